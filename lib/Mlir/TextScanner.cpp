#include "mlir-weights/Mlir/TextScanner.h"

#include "mlir-weights/Mlir/ResourceKey.h"

#include <algorithm>

namespace mlir_weights {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

/// The offset after the quote that closes the string literal at `position`.
size_t findStringEnd(std::string_view text, size_t position) {
  for (size_t quote = text.find('"', position); quote != kNotFound;
       quote = text.find('"', quote + 1)) {
    size_t escapes = quote;
    while (escapes > position && text[escapes - 1] == '\\')
      --escapes;
    if ((quote - escapes) % 2 == 0)
      return quote + 1;
  }
  return kNotFound;
}

/// Skips whitespace and comments.
size_t skipTrivia(std::string_view text, size_t position) {
  while (position < text.size()) {
    if (text.compare(position, 2, "//") == 0)
      position = std::min(text.find_first_of("\r\n", position), text.size());
    else if (std::string_view(" \t\r\n").find(text[position]) != kNotFound)
      ++position;
    else
      break;
  }
  return position;
}

size_t skipIdentifier(std::string_view text, size_t position) {
  while (position < text.size() && continuesIdentifier(text[position]))
    ++position;
  return position;
}

/// The token of `<key>` at `position`; empty if something else is there.
std::string_view parseKeyToken(std::string_view text, size_t position) {
  position = skipTrivia(text, position);
  if (text.compare(position, 1, "<") != 0)
    return {};
  size_t start = skipTrivia(text, position + 1);
  size_t end = text.compare(start, 1, "\"") == 0
                   ? findStringEnd(text, start + 1)
                   : skipIdentifier(text, start);
  if (end == kNotFound || text.compare(skipTrivia(text, end), 1, ">") != 0)
    return {};
  return text.substr(start, end - start);
}

} // namespace

TextScan scanText(std::string_view text, bool isInString) {
  TextScan scan;
  size_t position = isInString ? findStringEnd(text, 0) : 0;
  while (position < text.size()) {
    const size_t start = position++;
    const char first = text[start];
    if (first == '"') {
      position = findStringEnd(text, position);
    } else if (first == '/') {
      position = std::max(position, skipTrivia(text, start));
    } else if (first == '{' && text.compare(start, 3, "{-#") == 0) {
      scan.end = start;
      return scan;
    } else if (continuesIdentifier(first) || first == '#' || first == '!' ||
               first == '%' || first == '@' || first == '^') {
      position = skipIdentifier(text, position);
      if (text.substr(start, position - start) == "dense_resource")
        if (std::string_view key = parseKeyToken(text, position); !key.empty())
          scan.keyTokens.push_back(key);
    }
  }
  scan.end = text.size();
  scan.isInString = position == kNotFound;
  return scan;
}

void KeyRewriter::feed(std::string_view piece) {
  constexpr size_t kBufferSize = size_t{256} << 10;
  // The printer passes the digits of a large `dense<"0x...">` as one piece.
  constexpr std::string_view kHexOpening = "\"0x";
  if (piece.size() >= kBufferSize && buffer.size() >= kHexOpening.size() &&
      buffer.compare(buffer.size() - kHexOpening.size(), kNotFound,
                     kHexOpening) == 0 &&
      piece.find('"') == kNotFound) {
    flush();
    return sink(piece);
  }
  buffer += piece;
  if (buffer.size() >= kBufferSize && buffer.back() == '\n')
    flush();
}

void KeyRewriter::flush() {
  TextScan scan = scanText(buffer, isInString);
  isInString = scan.isInString;
  std::string output;
  size_t copiedSize = 0;
  for (std::string_view token : scan.keyTokens) {
    const size_t start = token.data() - buffer.data();
    output.append(buffer, copiedSize, start - copiedSize);
    output += quoteKey(rename(unquoteKey(token)));
    copiedSize = start + token.size();
  }
  output.append(buffer, copiedSize);
  buffer.clear();
  sink(output);
}

} // namespace mlir_weights
