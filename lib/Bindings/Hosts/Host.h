/// One copy of MLIR with its Python bindings. Only the virtual functions differ
/// between a host that exports its C API and one that does not; they check
/// nothing, and their arguments must be this host's.

#pragma once

#include "Interpreter.h"
#include "mlir-weights/Mlir/Builtin.h"
#include "mlir-weights/Mlir/ModuleScanner.h"
#include "mlir-weights/Mlir/ResourceRegistry.h"

namespace mlir_weights {

class Host;

struct Context {
  Host &host;
  nb::object object;
  MlirContext handle;
};

/// The pointer behind one of a host's objects.
template <typename Handle> Handle getHandle(nb::handle object) {
  nb::object capsule = getAttribute(object, INTERNED("_CAPIPtr"));
  void *pointer =
      PyCapsule_GetPointer(capsule.ptr(), PyCapsule_GetName(capsule.ptr()));
  if (!pointer)
    throw nb::python_error();
  return {pointer};
}

/// An operation, name, attribute or type. A host with a C API needs only the
/// pointer, and avoids the cost of a Python object.
struct Ref {
  void *pointer = nullptr;
  nb::object object = {};

  static Ref fromObject(nb::handle object) {
    return {getHandle<MlirAttribute>(object).ptr, nb::borrow(object)};
  }

  /// In Python, a handle is the pointer as an int, or else the host's object.
  static Ref fromHandle(nb::handle handle) {
    if (handle.is_none())
      return {};
    return PyLong_CheckExact(handle.ptr()) ? Ref{PyLong_AsVoidPtr(handle.ptr())}
                                           : fromObject(handle);
  }
  nb::object toHandle() const {
    return object ? object : stealOrThrow(PyLong_FromVoidPtr(pointer));
  }
};

/// The type of an attribute to be made: `given`, or if that is null, a ranked
/// tensor of `shape` and `element`.
struct TypeChoice {
  const Ref &given;
  const Dims &shape;
  const ElementType &element;
};

/// Makes a host's objects of one class from their pointers.
class Factory {
public:
  explicit Factory(const nb::object &type);
  nb::object create(const Context &context, void *pointer);

private:
  nb::handle function;
  std::string className, capsuleName;
};

class Host {
public:
  /// Receives each piece of bytecode, and the object that owns it if any does.
  using PieceSink = std::function<void(std::string_view, nb::handle)>;

  Host(nb::handle ir, std::string package);
  Host(const Host &) = delete;
  Host &operator=(const Host &) = delete;
  virtual ~Host() = default;

  /// Null if the host hides its C API.
  virtual const CApi *getCApi() const = 0;
  virtual bool isTransient(const Context &context) const = 0;
  virtual std::optional<TensorType> describe(const Ref &type) const = 0;
  virtual Ref getAttributeType(const Ref &attribute) const = 0;

  /// Calls `resource.release()` once: when the context dies, or on failure.
  virtual Ref makeResource(const Context &context, TypeChoice type,
                           const std::string &key, Resource &resource,
                           bool isMutable) = 0;
  /// Null if `bytes` has a size that the host does not take for `type`.
  virtual Ref makeDense(const Context &context, TypeChoice type,
                        std::string_view bytes) = 0;
  /// The stored bytes of a `dense<>`, with `packed` set if they hold eight
  /// elements each. `memory` is null if the context owns them.
  virtual Tensor readDense(const Context &context, const Ref &attribute,
                           const TensorType &type) = 0;
  virtual bool isSplat(const Ref &dense) const = 0;

  virtual std::string printAttribute(const Ref &attribute) const = 0;
  virtual std::string printType(const Ref &type) const = 0;
  /// The text of an array attribute of `attributes`.
  virtual std::string printArray(const Context &context,
                                 const std::vector<Ref> &attributes) = 0;
  /// The elements of the array attribute `text`, which must be valid.
  virtual std::vector<Ref> parseArray(const Context &context,
                                      const std::string &text) = 0;
  virtual void writeBytecode(nb::handle op, const PieceSink &sink) const = 0;
  virtual ModuleScan<Ref> scanModule(nb::handle op,
                                     const ScanOptions &options) = 0;
  virtual void setAttribute(const Ref &op, const Ref &name,
                            const Ref &attribute) = 0;
  virtual void appendGlobals(const Context &context, nb::handle module,
                             const nb::dict &values) = 0;

  /// `attribute` as an instance of `attributeType`, one of the classes below.
  nb::object toPython(const Context &context, const Ref &attribute,
                      nb::handle attributeType);

  /// Throws if this host's MLIR is too old for `element`.
  void requireType(const ElementType &element);
  /// Whether `dense<>` holds eight 1-bit elements in a byte.
  bool packsBits(const Context &context);
  ResourceRegistry &getRegistry(const Context &context);
  /// Whether a key is printed in quotes where it needs them. This is known once
  /// there is a registry.
  bool quotesKeys() const { return quotes; }
  /// The key of each `dense_resource`.
  std::vector<std::string> getKeys(const Context &context,
                                   const std::vector<Ref> &resources);
  /// Records `attribute` as that of `resource`.
  void registerAttribute(const Context &context, ResourceRegistry &registry,
                         Resource &resource, const Ref &attribute);
  /// An operation that holds nothing but `attribute`.
  nb::object createCarrier(const Context &context, const Ref &attribute);

  /// Hosts are never unloaded, so these references are never dropped.
  const nb::handle ir, contextClass, typeClass, attributeClass, denseClass,
      resourceClass, moduleClass, operationClass;
  const std::string package;
  Factory attributes, types, operations, modules;

private:
  std::array<bool, kNumElementTypes> hasType = {};
  std::optional<bool> packs;
  bool quotes = false;
};

std::unique_ptr<Host> makeCApiHost(nb::handle ir, std::string package,
                                   std::unique_ptr<CApi> api);
std::unique_ptr<Host> makePythonHost(nb::handle ir, std::string package);

} // namespace mlir_weights
