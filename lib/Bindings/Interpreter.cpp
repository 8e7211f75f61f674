#include "Interpreter.h"

#include "mlir-weights/Core/Platform.h"

namespace mlir_weights {
namespace {

/// CPython ends a thread that asks for the GIL during shutdown by unwinding it,
/// which would abort the process in the first destructor or catch-all on the
/// way. Such a thread waits here for the process to end, as in Python 3.14.
template <typename Body> void blockIfUnwound(Body body) {
  struct UnwindGuard {
    bool isUnwinding = true;
    ~UnwindGuard() {
      if (isUnwinding)
        suspendThreadForever();
    }
  } guard;
  body();
  guard.isUnwinding = false;
}

} // namespace

void withGil(void (*body)(void *), void *argument) {
  blockIfUnwound([&] {
    if (!Py_IsInitialized())
      return;
    PyGILState_STATE state = PyGILState_Ensure();
    body(argument);
    PyGILState_Release(state);
  });
}

void withoutGil(int64_t bytes, const std::function<void()> &body) {
  // Getting the GIL back from a busy thread takes a switch interval.
  constexpr int64_t kMinBytes = int64_t{256} << 10;
  if (bytes < kMinBytes)
    return body();
  std::exception_ptr error;
  PyThreadState *state = PyEval_SaveThread();
  try {
    body();
  } catch (...) {
    error = std::current_exception();
  }
  blockIfUnwound([&] { PyEval_RestoreThread(state); });
  if (error)
    std::rethrow_exception(error);
}

std::string getTypeName(nb::handle object) {
  return nb::inst_name(object).c_str();
}

std::string getRepr(nb::handle object) { return nb::repr(object).c_str(); }

std::string getStr(nb::handle object) { return fromText(nb::str(object)); }

nb::str toText(std::string_view bytes) {
  return nb::borrow<nb::str>(stealOrThrow(PyUnicode_DecodeUTF8(
      bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "surrogateescape")));
}

std::string fromText(nb::handle text) {
  Py_ssize_t size = 0;
  if (const char *data = PyUnicode_AsUTF8AndSize(text.ptr(), &size))
    return {data, static_cast<size_t>(size)};
  PyErr_Clear();
  auto bytes = nb::borrow<nb::bytes>(stealOrThrow(
      PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape")));
  return {bytes.c_str(), bytes.size()};
}

void throwTypeError(const std::string &message) {
  throw nb::type_error(message.c_str());
}

} // namespace mlir_weights
