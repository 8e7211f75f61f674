/// Lets MLIR call a function that may throw.

#pragma once

#include <exception>
#include <functional>

namespace mlir_weights {

/// Stores the exception of `body`, which must not unwind through MLIR.
template <typename Argument> class GuardedCallback {
public:
  explicit GuardedCallback(const std::function<void(Argument)> &body)
      : body(body) {}

  static void call(Argument argument, void *data) {
    auto &self = *static_cast<GuardedCallback *>(data);
    try {
      if (!self.error)
        self.body(argument);
    } catch (const std::exception &) {
      self.error = std::current_exception();
    }
  }

  void rethrow() const {
    if (error)
      std::rethrow_exception(error);
  }

private:
  const std::function<void(Argument)> &body;
  std::exception_ptr error;
};

} // namespace mlir_weights
