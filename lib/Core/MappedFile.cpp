#include "mlir-weights/Core/MappedFile.h"

#include <stdexcept>
#include <tuple>

namespace mlir_weights {

MappedFile::MappedFile(int descriptor, std::string path)
    : path(std::move(path)) {
  std::tie(guard, address, byteCount) =
      FileGuard::addMapping(descriptor, this->path);
}

MappedFile::~MappedFile() {
  if (guard)
    FileGuard::removeMapping(guard, address);
}

void MappedFile::check() const {
  if (std::optional<int64_t> newSize =
          guard ? guard->findChange() : std::nullopt)
    throw std::runtime_error(
        path + " was truncated or rewritten after it was mapped (it had " +
        std::to_string(byteCount) + " bytes and has " +
        std::to_string(*newSize) + "). Open it again.");
}

} // namespace mlir_weights
