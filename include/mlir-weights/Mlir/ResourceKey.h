/// Resource names as users give them, and as MLIR holds and prints them.

#pragma once

#include <string>
#include <string_view>

namespace mlir_weights {

/// The key to give a host for `name`. If `name` needs quotes and the host has
/// none, the key is `_$` and `name`, with each non-identifier byte escaped as
/// `$` and two hex digits.
std::string encodeName(std::string_view name, bool hostQuotes);

/// Undoes `encodeName`, whichever host the key was made for.
std::string decodeName(std::string_view key);

/// `key` as MLIR's text has it: bare if it can be, else a string literal.
std::string quoteKey(std::string_view key);

/// The text of a bare identifier or a string literal.
std::string unquoteKey(std::string_view token);

inline bool startsIdentifier(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

inline bool continuesIdentifier(char c) {
  return startsIdentifier(c) || (c >= '0' && c <= '9') || c == '.' || c == '$';
}

} // namespace mlir_weights
