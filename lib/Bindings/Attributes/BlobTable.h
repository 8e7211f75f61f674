/// The resources of a serialized module, while MLIR parses that without them.

#pragma once

#include "Attributes/Readback.h"

#include <charconv>

namespace mlir_weights {

struct BlobTable {
  struct Entry {
    std::string key;
    std::optional<StoredBlob> blob;
    /// MLIR's parser reads this entry itself, so it has no placeholder.
    bool isEmbedded = false;
  };

  /// Chooses placeholders that no earlier parse has used.
  void renewPlaceholders() {
    static uint64_t parseCount = 0;
    prefix = "_mw$" + std::to_string(parseCount++) + "$";
  }

  std::string getPlaceholder(size_t index) const {
    return prefix + std::to_string(index);
  }

  const Entry *findPlaceholder(std::string_view key) const {
    if (key.substr(0, prefix.size()) != prefix)
      return nullptr;
    size_t index = entries.size();
    std::from_chars(key.data() + prefix.size(), key.data() + key.size(), index);
    return index < entries.size() ? &entries[index] : nullptr;
  }

  std::vector<Entry> entries;
  std::string prefix;
};

/// In Python, a blob is None or (bytes, alignment).
inline nb::object blobToPython(const std::optional<StoredBlob> &blob) {
  if (!blob)
    return nb::none();
  return nb::make_tuple(blob->toTensor(), blob->alignment);
}

inline std::optional<StoredBlob> blobFromPython(nb::handle blob) {
  if (blob.is_none())
    return std::nullopt;
  nb::object first = blob[0];
  const auto &bytes = nb::cast<const Tensor &>(first);
  return StoredBlob{bytes.data, bytes.getByteCount(),
                    nb::cast<int64_t>(blob[1]), bytes.memory};
}

} // namespace mlir_weights
