#include "mlir-weights/Mlir/BytecodeScanner.h"

#include "Varint.h"

#include <algorithm>
#include <utility>

namespace mlir_weights {
namespace {

constexpr std::string_view kMagic = "ML\xEFR";
constexpr char kPadding = '\xCB';
constexpr uint8_t kIsAligned = 0x80;
constexpr uint8_t kBlobKind = 0;
constexpr uint64_t kDenseElementsCode = 18;
constexpr uint64_t kMaxAlignment = uint64_t{1} << 30;

enum SectionId : uint8_t {
  kStrings = 0,
  kDialects = 1,
  kAttributes = 2,
  kAttributeOffsets = 3,
  kResources = 5,
  kResourceOffsets = 6,
};

bool isDeferredSection(uint8_t section) {
  return section == kStrings || section == kResources ||
         section == kResourceOffsets;
}

uint64_t computePadding(uint64_t position, uint64_t alignment) {
  if (alignment == 0 || alignment > kMaxAlignment ||
      (alignment & (alignment - 1)))
    throwMalformed("an alignment is " + std::to_string(alignment));
  return -position & (alignment - 1);
}

std::string encodeSection(uint8_t id, const std::string &body) {
  std::string section(1, static_cast<char>(id));
  appendVarint(section, body.size());
  return section + body;
}

std::string encodeStringTable(const std::vector<std::string_view> &strings) {
  std::string table;
  appendVarint(table, strings.size());
  for (auto text = strings.rbegin(); text != strings.rend(); ++text)
    appendVarint(table, text->size() + 1);
  for (std::string_view text : strings)
    table.append(text).push_back('\0');
  return table;
}

} // namespace

void BytecodeScanner::feed(std::string_view piece, const Sink &sink) {
  auto consumeBytes = [&](uint64_t maxSize) {
    std::string_view part = piece.substr(0, maxSize);
    piece.remove_prefix(part.size());
    position += part.size();
    return part;
  };
  while (!piece.empty()) {
    if (padding != 0) {
      padding -= consumeBytes(padding).size();
    } else if (state == State::Body || state == State::EntryData) {
      consumeBody(consumeBytes(remaining), sink);
    } else {
      header += consumeBytes(1);
      parseHeader(sink);
    }
  }
}

void BytecodeScanner::forwardToSink(std::string_view part, const Sink &sink) {
  forwardedSize += part.size();
  sink(part);
}

/// Acts on `header` if it is complete.
void BytecodeScanner::parseHeader(const Sink &sink) {
  if (state == State::Entry) {
    if (!parseEntryHeader())
      return;
  } else if (state == State::File) {
    if (!parseFileHeader())
      return;
    forwardToSink(header, sink);
  } else {
    if (!parseSectionHeader())
      return;
    if (!isDeferredSection(section))
      forwardToSink(header, sink);
    sections[section].start = forwardedSize;
  }
  header.clear();
}

bool BytecodeScanner::parseFileHeader() {
  if (header.size() < kMagic.size())
    return false;
  Cursor cursor{header};
  if (cursor.readBytes(kMagic.size()) != kMagic)
    throwMalformed("it does not start with MLIR's magic number");
  if (!cursor.hasVarint())
    return false;
  version = cursor.readVarint();
  // The producer's name ends the header.
  if (cursor.rest.empty() || cursor.rest.back() != '\0')
    return false;
  state = State::Section;
  return true;
}

bool BytecodeScanner::parseSectionHeader() {
  Cursor cursor{header};
  uint8_t code = cursor.readBytes(1)[0];
  section = code & ~kIsAligned;
  if (!cursor.hasVarint())
    return false;
  remaining = cursor.readVarint();
  if (code & kIsAligned) {
    if (!cursor.hasVarint())
      return false;
    if (section != kResources)
      throwMalformed("section " + std::to_string(section) + " is aligned");
    padding = computePadding(position, cursor.readVarint());
  }
  if (sections[section].seen)
    throwMalformed("section " + std::to_string(section) + " is repeated");
  sections[section] = {true, 0, remaining};
  if (section == kResources) {
    resourceStart = position + padding;
    resourceSize = remaining;
    parseOffsets();
    advanceToNextEntry();
  } else {
    state = remaining ? State::Body : State::Section;
  }
  return true;
}

void BytecodeScanner::parseOffsets() {
  Cursor cursor{offsetSection};
  externalGroups = cursor.readCount();
  uint64_t remainingSize = sections[kResources].size;
  while (!cursor.rest.empty()) {
    Group group = {cursor.readVarint(), entries.size(), cursor.readCount()};
    groups.push_back(group);
    for (size_t i = 0; i < group.count; ++i) {
      Entry &added = entries.emplace_back();
      added.key = cursor.readVarint();
      added.size = cursor.readVarint();
      added.kind = cursor.readBytes(1)[0];
      if (__builtin_sub_overflow(remainingSize, added.size, &remainingSize))
        throwMalformed("its resources are larger than their section");
    }
  }
  if (remainingSize != 0 || externalGroups > groups.size())
    throwMalformed("its resources do not fill their section");
}

/// Moves to the first entry from `entry` on that has any bytes.
void BytecodeScanner::advanceToNextEntry() {
  while (entry < entries.size() && entries[entry].size == 0)
    ++entry;
  if (entry == entries.size()) {
    state = State::Section;
    return;
  }
  remaining = entries[entry].size;
  state = entries[entry].kind == kBlobKind ? State::Entry : State::EntryData;
}

bool BytecodeScanner::parseEntryHeader() {
  Blob &blob = entries[entry].blob;
  Cursor cursor{header};
  if (!cursor.hasVarint())
    return false;
  // An empty blob that was parsed from text has alignment 0.
  blob.alignment = std::max<uint64_t>(cursor.readVarint(), 1);
  if (!cursor.hasVarint())
    return false;
  uint64_t size = cursor.readVarint();
  padding = computePadding(position, blob.alignment);
  if (size > remaining || remaining - size != header.size() + padding)
    throwMalformed("a blob of " + std::to_string(size) +
                   " bytes has an entry of " + std::to_string(remaining));
  remaining = size;
  state = State::EntryData;
  if (size == 0) {
    blob.data = "";
    ++entry;
    advanceToNextEntry();
  }
  return true;
}

void BytecodeScanner::consumeBody(std::string_view part, const Sink &sink) {
  remaining -= part.size();
  if (state == State::EntryData) {
    Entry &current = entries[entry];
    if (current.kind != kBlobKind)
      current.other += part;
    else if (remaining != 0)
      throwMalformed("a blob is truncated");
    else
      current.blob.data = part;
    if (remaining == 0) {
      ++entry;
      advanceToNextEntry();
    }
    return;
  }

  if (section == kStrings)
    stringSection += part;
  else if (section == kResourceOffsets)
    offsetSection += part;
  else
    forwardToSink(part, sink);
  if (section == kDialects)
    dialectSection += part;
  if (remaining == 0)
    state = State::Section;
}

void BytecodeScanner::parseStrings() {
  Cursor cursor{stringSection};
  strings.resize(cursor.readCount());
  // The sizes come last to first, and the text runs to the end of the section.
  for (auto text = strings.rbegin(); text != strings.rend(); ++text) {
    uint64_t size = cursor.readCount();
    if (size == 0)
      throwMalformed("a string has no terminator");
    *text = cursor.rest.substr(cursor.rest.size() - size, size - 1);
    cursor.rest.remove_suffix(size);
  }
}

std::string_view BytecodeScanner::getString(uint64_t index) const {
  if (index >= strings.size())
    throwMalformed("there is no string " + std::to_string(index));
  return strings[index];
}

void BytecodeScanner::findBuiltinGroup() {
  Cursor cursor{dialectSection};
  for (uint64_t dialect = 0, n = cursor.readCount(); dialect < n; ++dialect) {
    uint64_t name = cursor.readVarint();
    // From version 1 on, a flag says that the dialect's own version follows.
    if (version >= 1 && (name & 1)) {
      cursor.readBytes(1);
      cursor.readBytes(cursor.readVarint());
    }
    if (getString(version >= 1 ? name >> 1 : name) != "builtin")
      continue;
    for (size_t i = externalGroups; i < groups.size(); ++i)
      if (groups[i].owner == dialect)
        builtin = groups[i];
    return;
  }
}

std::vector<Blob> BytecodeScanner::finish() {
  if (state != State::Section || !header.empty() || padding != 0)
    throwMalformed("it ends inside a section, after " +
                   std::to_string(position) + " bytes");
  if (sections[kResources].seen != sections[kResourceOffsets].seen)
    throwMalformed(
        "it has only one of the resource and resource offset sections");
  parseStrings();
  findBuiltinGroup();
  for (Entry &each : entries)
    each.blob.key = getString(each.key);
  std::vector<Blob> blobs;
  blobs.reserve(builtin.count);
  for (size_t i = builtin.first; i < builtin.first + builtin.count; ++i) {
    if (entries[i].kind != kBlobKind)
      throwMalformed("a builtin resource is not a blob");
    blobs.push_back(std::move(entries[i].blob));
  }
  return blobs;
}

std::vector<ExternalResource> BytecodeScanner::getExternalResources() const {
  std::vector<ExternalResource> result;
  for (size_t g = 0; g < externalGroups; ++g)
    for (size_t i = 0; i < groups[g].count; ++i) {
      const Entry &each = entries[groups[g].first + i];
      std::string_view data = each.blob.data.value_or(each.other);
      if (each.kind == ExternalResource::kString)
        data = getString(Cursor{each.other}.readVarint());
      else if (each.kind > ExternalResource::kString)
        throwMalformed("a resource has kind " + std::to_string(each.kind));
      result.push_back({std::string(getString(groups[g].owner)), each.blob.key,
                        each.kind, each.blob.alignment, std::string(data)});
    }
  return result;
}

BytecodeTail
BytecodeScanner::layoutTail(const std::vector<BlobHeader> &blobs,
                            const std::vector<ExternalResource> &externals,
                            std::string_view lastString) const {
  if (blobs.size() != builtin.count)
    throw std::logic_error("each resource needs one replacement");
  // The old strings stay, as attributes may use them too.
  std::vector<std::string_view> table = strings;
  auto addString = [&](std::string_view text) {
    table.push_back(text);
    return table.size() - 1;
  };

  BytecodeTail tail;
  tail.headers.reserve(blobs.size());
  std::string offsets;
  uint64_t sectionSize = 0;
  uint64_t sectionAlignment = 1;
  // `content` is what precedes the data of a blob, or all of another entry.
  auto addEntry = [&](uint64_t key, uint8_t kind, std::string content,
                      std::optional<uint64_t> blobSize, uint64_t alignment) {
    if (blobSize) {
      appendVarint(content, alignment);
      appendVarint(content, *blobSize);
      content.append(computePadding(sectionSize + content.size(), alignment),
                     kPadding);
      sectionAlignment = std::max(sectionAlignment, alignment);
    }
    const uint64_t size = content.size() + blobSize.value_or(0);
    appendVarint(offsets, key);
    appendVarint(offsets, size);
    offsets += static_cast<char>(kind);
    sectionSize += size;
    tail.trailer += content;
  };

  // Each external resource gets a group, which MLIR merges by name.
  appendVarint(offsets, externals.size());
  for (const ExternalResource &external : externals) {
    appendVarint(offsets, addString(external.group));
    appendVarint(offsets, 1);
    const bool isBlob = external.kind == ExternalResource::kBlob;
    std::string content;
    if (external.kind == ExternalResource::kString)
      appendVarint(content, addString(external.data));
    else if (!isBlob)
      content = external.data;
    addEntry(addString(external.key), external.kind, content,
             isBlob ? std::optional(external.data.size()) : std::nullopt,
             external.alignment);
    if (isBlob)
      tail.trailer += external.data;
  }
  for (size_t g = externalGroups; g < groups.size(); ++g) {
    appendVarint(offsets, groups[g].owner);
    appendVarint(offsets, groups[g].count);
    for (size_t i = groups[g].first; i < groups[g].first + groups[g].count;
         ++i) {
      const Entry &old = entries[i];
      if (size_t index = i - builtin.first; index < builtin.count) {
        const BlobHeader &blob = blobs[index];
        addEntry(blob.key == strings[old.key] ? old.key : addString(blob.key),
                 kBlobKind, {}, blob.size, blob.alignment);
        tail.headers.push_back(std::exchange(tail.trailer, {}));
        continue;
      }
      const std::optional<std::string_view> &data = old.blob.data;
      addEntry(old.key, old.kind, old.other,
               data ? std::optional(data->size()) : std::nullopt,
               old.blob.alignment);
      tail.trailer += data.value_or("");
    }
  }

  tail.opening = encodeSection(kResourceOffsets, offsets);
  tail.opening += static_cast<char>(kResources | kIsAligned);
  appendVarint(tail.opening, sectionSize);
  appendVarint(tail.opening, sectionAlignment);
  tail.opening.append(
      computePadding(forwardedSize + tail.opening.size(), sectionAlignment),
      kPadding);
  addString(lastString);
  tail.stringSection = encodeSection(kStrings, encodeStringTable(table));
  return tail;
}

std::string_view BytecodeScanner::findDenseData(std::string_view head) const {
  auto openSection = [&](SectionId id) {
    return Cursor{head.substr(sections[id].start, sections[id].size)};
  };
  Cursor offsets = openSection(kAttributeOffsets);
  Cursor attributes = openSection(kAttributes);
  uint64_t remainingCount = offsets.readCount();
  offsets.readVarint(); // The number of types, which follow the attributes.
  while (remainingCount != 0) {
    offsets.readVarint(); // The dialect of this group.
    for (uint64_t n = offsets.readCount(); n != 0 && remainingCount != 0;
         --n, --remainingCount) {
      uint64_t sizeAndIsBinary = offsets.readVarint();
      Cursor attribute{attributes.readBytes(sizeAndIsBinary >> 1)};
      if ((sizeAndIsBinary & 1) &&
          attribute.readVarint() == kDenseElementsCode) {
        attribute.readVarint(); // Its type.
        return attribute.readBytes(attribute.readVarint());
      }
    }
  }
  throwMalformed("it holds no dense attribute");
}

} // namespace mlir_weights
