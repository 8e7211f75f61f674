/// Separates MLIR bytecode from its resources, and joins the two again.
///
/// The format is that of https://mlir.llvm.org/docs/BytecodeFormat/. The input
/// may be split anywhere except inside a blob. Each blob is kept as a pointer,
/// so scanning the output of MLIR's writer finds each blob's own memory without
/// reading it.

#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mlir_weights {

struct Blob {
  std::string key;
  uint64_t alignment = 1;
  /// Empty for a resource that is only declared.
  std::optional<std::string_view> data;
};

/// An entry of `external_resources`.
struct ExternalResource {
  enum Kind : uint8_t { kBlob, kBool, kString };
  std::string group, key;
  uint8_t kind = kBlob;
  uint64_t alignment = 1;
  std::string data;
};

struct BlobHeader {
  std::string key;
  uint64_t alignment = 1;
  /// Empty for a resource that is only declared.
  std::optional<uint64_t> size;
};

/// What follows the bytes that `feed` passed on: `opening`, each of `headers`
/// with its blob's data, `trailer` and `stringSection`.
struct BytecodeTail {
  /// Ends where the body of the resource section starts.
  std::string opening;
  std::vector<std::string> headers;
  std::string trailer, stringSection;
};

/// Throws std::invalid_argument on malformed input.
class BytecodeScanner {
public:
  using Sink = std::function<void(std::string_view)>;

  /// Passes to `sink` all of `piece` but the resources and the string table.
  void feed(std::string_view piece, const Sink &sink);

  /// Ends the input, and returns the builtin dialect's resources.
  std::vector<Blob> finish();

  /// Call these after `finish`.
  std::vector<ExternalResource> getExternalResources() const;
  /// The offsets in the input at which the resource section's body starts and
  /// ends.
  std::pair<uint64_t, uint64_t> getResourceRange() const {
    return {resourceStart, resourceStart + resourceSize};
  }

  /// Lays out the sections that `feed` deferred, with `blobs` in place of those
  /// of `finish` and with other external resources. `lastString` ends the file.
  BytecodeTail layoutTail(const std::vector<BlobHeader> &blobs,
                          const std::vector<ExternalResource> &externals,
                          std::string_view lastString) const;

  /// The data of the one `dense<>` in `head`, which is all that `feed` passed
  /// on.
  std::string_view findDenseData(std::string_view head) const;

private:
  enum class State : uint8_t { File, Section, Body, Entry, EntryData };

  struct Entry {
    uint64_t key = 0, size = 0;
    uint8_t kind = 0;
    Blob blob;
    /// The content of an entry that is not a blob.
    std::string other;
  };
  struct Group {
    uint64_t owner = 0;
    size_t first = 0, count = 0;
  };
  struct Span {
    bool seen = false;
    uint64_t start = 0, size = 0;
  };

  void parseHeader(const Sink &sink);
  bool parseFileHeader();
  bool parseSectionHeader();
  bool parseEntryHeader();
  void consumeBody(std::string_view part, const Sink &sink);
  void forwardToSink(std::string_view part, const Sink &sink);
  void parseOffsets();
  void advanceToNextEntry();
  void parseStrings();
  void findBuiltinGroup();
  std::string_view getString(uint64_t index) const;

  State state = State::File;
  std::string header;
  uint64_t position = 0, forwardedSize = 0, padding = 0, remaining = 0,
           version = 0;
  uint8_t section = 0;
  std::array<Span, 128> sections;
  std::string stringSection, dialectSection, offsetSection;
  std::vector<std::string_view> strings;
  std::vector<Entry> entries;
  std::vector<Group> groups;
  uint64_t externalGroups = 0, resourceStart = 0, resourceSize = 0;
  size_t entry = 0;
  Group builtin;
};

} // namespace mlir_weights
