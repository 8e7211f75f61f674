// Checks that each accepted input round-trips through `layoutTail` with the
// same blobs.

#include "mlir-weights/Mlir/BytecodeScanner.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

using namespace mlir_weights;

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point.
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  std::string output;
  auto append = [&](std::string_view piece) { output += piece; };
  BytecodeScanner first;
  std::vector<Blob> blobs;
  std::vector<ExternalResource> externals;
  try {
    first.feed({data, size}, append);
    blobs = first.finish();
    externals = first.getExternalResources();
  } catch (const std::invalid_argument &) {
    return 0;
  }
  try {
    first.findDenseData(output);
  } catch (const std::invalid_argument &) { // NOLINT(bugprone-empty-catch)
  }

  std::vector<BlobHeader> headers;
  for (const Blob &blob : blobs)
    headers.push_back(
        {blob.key, blob.alignment,
         blob.data ? std::optional(blob.data->size()) : std::nullopt});
  BytecodeTail tail = first.layoutTail(headers, externals, "");
  output += tail.opening;
  for (size_t i = 0; i < blobs.size(); ++i)
    output.append(tail.headers[i]).append(blobs[i].data.value_or(""));
  output += tail.trailer + tail.stringSection;
  BytecodeScanner second;
  second.feed(output, [](std::string_view) {});
  std::vector<Blob> rescanned = second.finish();
  if (!std::equal(blobs.begin(), blobs.end(), rescanned.begin(),
                  rescanned.end(), [](const Blob &a, const Blob &b) {
                    return a.key == b.key && a.data == b.data;
                  }))
    std::abort();
  return 0;
}
