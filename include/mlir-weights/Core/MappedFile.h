/// A whole file in memory, protected from programs that overwrite it.

#pragma once

#include "mlir-weights/Core/FileGuard.h"
#include "mlir-weights/Core/Memory.h"

#include <string>

namespace mlir_weights {

class MappedFile final : public Memory {
public:
  /// Maps the open file `descriptor`, which the caller still owns. Throws
  /// std::system_error.
  MappedFile(int descriptor, std::string path);
  ~MappedFile() override;

  char *data() const { return address; }
  int64_t size() const { return byteCount; }
  void check() const override;

private:
  std::string path;
  char *address = nullptr;
  int64_t byteCount = 0;
  FileGuard *guard = nullptr;
};

} // namespace mlir_weights
