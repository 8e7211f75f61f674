/// The variable-width integers of MLIR bytecode: the number of trailing zeros
/// in the first byte is the number of bytes that follow it.

#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

namespace mlir_weights {

[[noreturn]] inline void throwMalformed(const std::string &cause) {
  throw std::invalid_argument("the bytecode is truncated or corrupt: " + cause);
}

inline void appendVarint(std::string &out, uint64_t value) {
  int length = 1;
  while (length < 9 && value >> (7 * length))
    ++length;
  if (length == 9)
    out += '\0';
  else
    value = (value << 1 | 1) << (length - 1);
  out.append(reinterpret_cast<const char *>(&value), length == 9 ? 8 : length);
}

/// Reads from the front of `rest`, and never past its end.
struct Cursor {
  std::string_view rest;

  bool hasVarint() const {
    return !rest.empty() && rest.size() >= getVarintLength();
  }

  uint64_t readVarint() {
    std::string_view encoded = readBytes(rest.empty() ? 1 : getVarintLength());
    uint64_t value = 0;
    if (encoded.size() == 9) {
      std::memcpy(&value, encoded.data() + 1, 8);
      return value;
    }
    std::memcpy(&value, encoded.data(), encoded.size());
    return value >> encoded.size();
  }

  /// A number of items that each take at least one of the remaining bytes.
  uint64_t readCount() {
    uint64_t value = readVarint();
    if (value > rest.size())
      throwMalformed("a list of " + std::to_string(value) + " items has " +
                     std::to_string(rest.size()) + " bytes");
    return value;
  }

  std::string_view readBytes(uint64_t size) {
    if (size > rest.size())
      throwMalformed("a section ends early");
    std::string_view front = rest.substr(0, size);
    rest.remove_prefix(size);
    return front;
  }

private:
  size_t getVarintLength() const {
    return __builtin_ctz(static_cast<uint8_t>(rest[0]) | 0x100) + 1;
  }
};

} // namespace mlir_weights
