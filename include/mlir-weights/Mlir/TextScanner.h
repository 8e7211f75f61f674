/// Finds the resource keys in MLIR's text, as its lexer would.

#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace mlir_weights {

struct TextScan {
  /// The key token of each `dense_resource<key>`, as a view into the text.
  std::vector<std::string_view> keyTokens;
  /// The offset of the first `{-#`, where the scan stops, else the text's size.
  size_t end = 0;
  /// Whether the text ends inside a string literal.
  bool isInString = false;
};

/// `isInString` says that `text` starts inside a string literal.
TextScan scanText(std::string_view text, bool isInString = false);

/// Renames the keys in the output of MLIR's printer, in bounded memory.
class KeyRewriter {
public:
  using Sink = std::function<void(std::string_view)>;
  using Rename = std::function<std::string(const std::string &)>;

  KeyRewriter(Rename rename, Sink sink)
      : rename(std::move(rename)), sink(std::move(sink)) {}

  void feed(std::string_view piece);
  /// Writes the buffered text, which must not end inside `dense_resource<>`.
  void flush();

private:
  Rename rename;
  Sink sink;
  std::string buffer;
  bool isInString = false;
};

} // namespace mlir_weights
