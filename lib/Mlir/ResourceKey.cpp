#include "mlir-weights/Mlir/ResourceKey.h"

#include <algorithm>
#include <charconv>

namespace mlir_weights {
namespace {

constexpr std::string_view kEncoded = "_$";

bool isBare(std::string_view text) {
  return !text.empty() && startsIdentifier(text[0]) &&
         std::all_of(text.begin(), text.end(), continuesIdentifier);
}

bool isEncoded(std::string_view key) {
  return key.substr(0, kEncoded.size()) == kEncoded;
}

std::string escape(std::string_view text, char marker, bool (*isPlain)(char)) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string result;
  for (char c : text) {
    auto byte = static_cast<unsigned char>(c);
    if (c != marker && isPlain(c))
      result += c;
    else
      result += {marker, kDigits[byte >> 4], kDigits[byte & 15]};
  }
  return result;
}

std::string unescape(std::string_view text, char marker) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    char c = text[i];
    if (c == marker && i + 1 < text.size()) {
      c = text[++i];
      unsigned char byte = 0;
      const char *digits = text.data() + i;
      if (i + 1 < text.size() &&
          std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
        c = static_cast<char>(byte);
        ++i;
      } else if (c == 'n') {
        c = '\n';
      } else if (c == 't') {
        c = '\t';
      }
    }
    result += c;
  }
  return result;
}

} // namespace

std::string encodeName(std::string_view name, bool hostQuotes) {
  // No host keeps the blob of an empty key in text.
  if ((hostQuotes || isBare(name)) && !name.empty() && !isEncoded(name))
    return std::string(name);
  return std::string(kEncoded) + escape(name, '$', continuesIdentifier);
}

std::string decodeName(std::string_view key) {
  return isEncoded(key) ? unescape(key.substr(kEncoded.size()), '$')
                        : std::string(key);
}

std::string quoteKey(std::string_view key) {
  if (isBare(key))
    return std::string(key);
  auto isPlain = [](char c) { return c >= ' ' && c <= '~' && c != '"'; };
  return '"' + escape(key, '\\', isPlain) + '"';
}

std::string unquoteKey(std::string_view token) {
  if (token.size() < 2 || token.front() != '"')
    return std::string(token);
  return unescape(token.substr(1, token.size() - 2), '\\');
}

} // namespace mlir_weights
