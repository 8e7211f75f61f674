/// The kernels between bytes and the hexadecimal text of a blob.

#pragma once

#include "Loops.h"

namespace mlir_weights {
namespace {

inline void encodeHex(const char *__restrict source, char *__restrict target,
                      int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    auto byte = static_cast<uint8_t>(source[i]);
    uint16_t digits = byte >> 4 | (byte & 15) << 8;
    uint16_t letters = ((digits + 0x0606) >> 4) & 0x0101;
    store<uint16_t>(target + 2 * i,
                    digits + 0x3030 + letters * ('A' - '9' - 1));
  }
}

inline bool decodeHex(const char *__restrict source, char *__restrict target,
                      int64_t count) {
  uint8_t combined = 0;
  auto decodeDigit = [&](uint8_t c) -> uint8_t {
    uint8_t digit = c - '0';
    uint8_t letter = (c | 0x20) - 'a';
    letter = letter < 6 ? letter + 10 : 0xFF;
    uint8_t result = digit < 10 ? digit : letter;
    combined |= result;
    return result;
  };
  for (int64_t i = 0; i < count; ++i)
    target[i] = static_cast<char>(decodeDigit(source[2 * i]) << 4 |
                                  decodeDigit(source[2 * i + 1]));
  return combined < 16;
}

} // namespace
} // namespace mlir_weights
