#include "Module.h"

#include "Attributes/BlobTable.h"
#include "Hosts/Discovery.h"
#include "mlir-weights/Mlir/ResourceKey.h"
#include "mlir-weights/Mlir/TextScanner.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <cstring>

using namespace nanobind::literals;

namespace mlir_weights {
namespace {

using ByteArray = nb::ndarray<nb::ro, uint8_t, nb::c_contig>;

std::string_view toView(const ByteArray &bytes) {
  return {reinterpret_cast<const char *>(bytes.data()), bytes.size()};
}

nb::bytes toBytes(std::string_view text) {
  return nb::bytes(text.data(), text.size());
}

/// `write` must not keep a piece after it returns.
BytecodeScanner::Sink makeSink(nb::object write) {
  return [write = std::move(write)](std::string_view piece) {
    callWith(write, stealOrThrow(PyMemoryView_FromMemory(
                        const_cast<char *>(piece.data()),
                        static_cast<Py_ssize_t>(piece.size()), PyBUF_READ)));
  };
}

std::string encodeNameFor(const Context &context, std::string_view name) {
  context.host.getRegistry(context); // This probes for quoted keys.
  return encodeName(name, context.host.quotesKeys());
}

/// The key and the blob with which MLIR's parser is to see entry `index`.
std::pair<std::string, std::optional<StoredBlob>>
getParsedEntry(const BlobTable &table, size_t index, const Context &context) {
  const BlobTable::Entry &entry = table.entries.at(index);
  if (!entry.isEmbedded)
    return {table.getPlaceholder(index), std::nullopt};
  // A larger alignment makes parsing from memory depend on the heap's address.
  constexpr int64_t kHeapAlignment = 16;
  std::string key = encodeNameFor(context, decodeName(entry.key));
  if (!entry.blob)
    return {key, std::nullopt};
  StoredBlob blob = *entry.blob;
  blob.alignment = std::min(blob.alignment, kHeapAlignment);
  return {key, blob};
}

/// Bytecode without its resources.
struct BytecodeDocument {
  BytecodeScanner scanner;
  /// What precedes the resources, unless it was streamed out.
  std::string head;

  BytecodeScanner::Sink makeHeadSink() {
    return [this](std::string_view piece) { head += piece; };
  }

  BlobTable scanBytes(const Tensor &bytes) {
    scanner.feed({bytes.data, static_cast<size_t>(bytes.getByteCount())},
                 makeHeadSink());
    BlobTable table;
    std::vector<Blob> blobs = scanner.finish();
    table.entries.reserve(blobs.size());
    for (Blob &blob : blobs) {
      auto &entry =
          table.entries.emplace_back(BlobTable::Entry{std::move(blob.key), {}});
      if (blob.data)
        entry.blob = {blob.data->data(),
                      static_cast<int64_t>(blob.data->size()),
                      static_cast<int64_t>(blob.alignment), bytes.memory};
    }
    return table;
  }

  nb::list scanOperation(nb::handle op, nb::handle write) {
    BytecodeScanner::Sink sink =
        write.is_none() ? makeHeadSink() : makeSink(nb::borrow(write));
    getContext(op).host.writeBytecode(
        op,
        [&](std::string_view piece, nb::handle) { scanner.feed(piece, sink); });
    nb::list keys;
    for (const Blob &blob : scanner.finish())
      keys.append(toText(blob.key));
    return keys;
  }

  Tensor render(const BlobTable &table, nb::handle owner) const {
    const Context context = getContext(owner);
    std::vector<BlobHeader> headers(table.entries.size());
    std::vector<std::string_view> contents(headers.size());
    for (size_t i = 0; i < headers.size(); ++i) {
      auto [key, blob] = getParsedEntry(table, i, context);
      headers[i].key = std::move(key);
      if (blob) {
        headers[i].alignment = blob->alignment;
        headers[i].size = blob->size;
        contents[i] = {blob->data, static_cast<size_t>(blob->size)};
      }
    }
    BytecodeTail tail = scanner.layoutTail(headers, {}, "");
    auto forEachPiece = [&](auto visit) {
      visit(head);
      visit(tail.opening);
      for (size_t i = 0; i < headers.size(); ++i) {
        visit(tail.headers[i]);
        visit(contents[i]);
      }
      visit(tail.trailer);
      visit(tail.stringSection);
    };
    int64_t size = 0;
    forEachPiece([&](std::string_view piece) { size += piece.size(); });
    Tensor output = Tensor::allocate(getByteType(), {size + 1});
    char *position = output.data;
    forEachPiece([&](std::string_view piece) {
      position += piece.copy(position, piece.size());
    });
    *position = '\0';
    return output;
  }

  nb::list getExternalResources() const {
    nb::list result;
    for (const ExternalResource &each : scanner.getExternalResources())
      result.append(nb::make_tuple(toText(each.group), toText(each.key),
                                   each.kind, each.alignment,
                                   toBytes(each.data)));
    return result;
  }

  nb::tuple layoutTail(const nb::list &blobs, const nb::list &externalResources,
                       const nb::str &lastString) const {
    std::vector<BlobHeader> headers;
    for (nb::handle blob : blobs)
      headers.push_back({fromText(nb::object(blob[0])),
                         nb::cast<uint64_t>(blob[1]),
                         nb::cast<std::optional<uint64_t>>(blob[2])});
    std::vector<ExternalResource> externals;
    for (nb::handle each : externalResources) {
      auto data = nb::cast<nb::bytes>(each[4]);
      externals.push_back({fromText(nb::object(each[0])),
                           fromText(nb::object(each[1])),
                           nb::cast<uint8_t>(each[2]),
                           nb::cast<uint64_t>(each[3]),
                           {data.c_str(), data.size()}});
    }
    BytecodeTail tail =
        scanner.layoutTail(headers, externals, fromText(lastString));
    nb::list blobHeaders;
    for (const std::string &header : tail.headers)
      blobHeaders.append(toBytes(header));
    return nb::make_tuple(toBytes(tail.opening), blobHeaders,
                          toBytes(tail.trailer), toBytes(tail.stringSection));
  }
};

/// A file object for MLIR's printer. It defers errors, which must not unwind
/// through MLIR, to `close`.
struct TextWriter {
  KeyRewriter rewriter;
  std::exception_ptr error;
};

void bindBlobTable(nb::module_ &module) {
  nb::class_<BlobTable>(module, "BlobTable")
      .def(nb::init<>())
      .def(
          "append",
          [](BlobTable &self, const nb::str &key, nb::handle blob) {
            self.entries.push_back({fromText(key), blobFromPython(blob)});
          },
          "key"_a, "blob"_a.none())
      .def("embed",
           [](BlobTable &self, size_t index) {
             self.entries.at(index).isEmbedded = true;
           })
      .def("renew_placeholders", &BlobTable::renewPlaceholders)
      .def("list_parsed_entries", [](const BlobTable &self, nb::handle owner) {
        const Context context = getContext(owner);
        nb::list result;
        for (size_t i = 0; i < self.entries.size(); ++i) {
          auto [key, blob] = getParsedEntry(self, i, context);
          result.append(nb::make_tuple(toText(key), blobToPython(blob)));
        }
        return result;
      });
}

void bindText(nb::module_ &module) {
  nb::class_<TextWriter>(module, "TextWriter")
      .def("__init__",
           [](TextWriter *self, const nb::object &rename,
              const nb::object &write) {
             auto renameKey = [rename](const std::string &key) {
               return fromText(callWith(rename, toText(key)));
             };
             new (self) TextWriter{{renameKey, makeSink(write)}, {}};
           })
      .def("write",
           [](TextWriter &self, const nb::bytes &piece) {
             try {
               if (!self.error)
                 self.rewriter.feed({piece.c_str(), piece.size()});
             } catch (const std::exception &) {
               self.error = std::current_exception();
             }
           })
      .def("close", [](TextWriter &self) {
        if (self.error)
          std::rethrow_exception(std::exchange(self.error, {}));
        self.rewriter.flush();
      });
  module.def("scan_text", [](const ByteArray &bytes) {
    std::string_view text = toView(bytes);
    TextScan scan = scanText(text);
    nb::list keys;
    for (std::string_view token : scan.keyTokens) {
      size_t start = token.data() - text.data();
      keys.append(nb::make_tuple(start, start + token.size(),
                                 toText(unquoteKey(token))));
    }
    return nb::make_tuple(keys, scan.end);
  });
  module.def(
      "encode_name",
      [](const nb::str &name, nb::handle owner) {
        return toText(owner.is_none()
                          ? encodeName(fromText(name), true)
                          : encodeNameFor(getContext(owner), fromText(name)));
      },
      "name"_a, "owner"_a.none());
  module.def("decode_name", [](const nb::str &key) {
    return toText(decodeName(fromText(key)));
  });
  module.def("quote_key", [](const nb::str &key) {
    return toText(quoteKey(fromText(key)));
  });
  module.def("unquote_key", [](const nb::str &token) {
    return toText(unquoteKey(fromText(token)));
  });
}

} // namespace

void bindDocuments(nb::module_ &module) {
  bindBlobTable(module);
  bindText(module);
  nb::class_<BytecodeDocument>(module, "BytecodeDocument")
      .def(nb::init<>())
      .def("scan_bytes", &BytecodeDocument::scanBytes)
      .def("scan_operation", &BytecodeDocument::scanOperation, "op"_a,
           "write"_a.none())
      .def("render", &BytecodeDocument::render)
      .def("get_external_resources", &BytecodeDocument::getExternalResources)
      .def("get_resource_range",
           [](const BytecodeDocument &self) {
             return self.scanner.getResourceRange();
           })
      .def("layout_tail", &BytecodeDocument::layoutTail);
  module.def("read_all_blobs", [](nb::handle op) {
    nb::dict result;
    for (const auto &[key, blob] : readAllBlobs(getContext(op), op))
      result[toText(key)] = blobToPython(blob);
    return result;
  });
  module.def(
      "parse_in_place",
      [](const Tensor &source, nb::handle owner) -> nb::object {
        const Context context = getContext(owner);
        const CApi *api = context.host.getCApi();
        MlirModule parsed =
            api ? parseModule(*api, context.handle,
                              {source.data,
                               static_cast<size_t>(source.getByteCount() - 1)})
                : MlirModule{};
        return parsed.ptr ? context.host.modules.create(context, parsed.ptr)
                          : nb::none();
      });
}

} // namespace mlir_weights
