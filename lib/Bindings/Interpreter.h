/// The GIL, references that any thread may release, and Python calls.

#pragma once

#include "Callbacks.h"

#include <exception>
#include <functional>
#include <string>
#include <string_view>

namespace mlir_weights {

/// Runs `body` with the GIL, from any thread. Does nothing if the interpreter
/// is shutting down: the process then releases the memory.
void withGil(void (*body)(void *), void *argument);

/// Runs `body` without the GIL if `bytes` is large enough to offset the cost.
void withoutGil(int64_t bytes, const std::function<void()> &body);

/// A `T` whose destructor needs the GIL, whose owner may be destroyed without
/// it.
template <typename T> class NeedsGil {
public:
  explicit NeedsGil(T held) : value(std::move(held)) {}
  NeedsGil(const NeedsGil &) = delete;
  NeedsGil &operator=(const NeedsGil &) = delete;
  ~NeedsGil() {
    withGil([](void *held) { static_cast<T *>(held)->~T(); }, &value);
  }
  T *operator->() { return &value; }
  const T *operator->() const { return &value; }

private:
  union {
    T value;
  };
};

/// An interned string, for the attribute look-ups of hot paths.
#define INTERNED(text)                                                         \
  ([] {                                                                        \
    static PyObject *string = PyUnicode_InternFromString(text);                \
    return nb::handle(string);                                                 \
  }())

/// Takes a new reference from the C API, or throws its error.
inline nb::object stealOrThrow(PyObject *result) {
  if (!result)
    throw nb::python_error();
  return nb::steal(result);
}

inline nb::object getAttribute(nb::handle object, nb::handle name) {
  return stealOrThrow(PyObject_GetAttr(object.ptr(), name.ptr()));
}

inline nb::object callMethod(nb::handle object, nb::handle name) {
  PyObject *self = object.ptr();
  return stealOrThrow(PyObject_VectorcallMethod(name.ptr(), &self, 1, nullptr));
}

inline nb::object callWith(nb::handle function, nb::handle argument) {
  PyObject *first = argument.ptr();
  return stealOrThrow(PyObject_Vectorcall(function.ptr(), &first, 1, nullptr));
}

inline bool isInstance(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject *>(type.ptr()));
}

std::string getTypeName(nb::handle object);
std::string getRepr(nb::handle object);
std::string getStr(nb::handle object);

/// Bytes that are not UTF-8 pass through a `str` as lone surrogates.
nb::str toText(std::string_view bytes);
std::string fromText(nb::handle text);

[[noreturn]] void throwTypeError(const std::string &message);

} // namespace mlir_weights
