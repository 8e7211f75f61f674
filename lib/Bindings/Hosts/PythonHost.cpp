// A host that hides its C API, reached through its Python methods.

#include "Hosts/Host.h"

#include "Arrays/Numpy.h"
#include "mlir-weights/Mlir/BytecodeScanner.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

namespace mlir_weights {
namespace {

/// The live contexts of these hosts, keyed by their registry's sentinel.
std::unordered_map<Resource *, nb::handle> &getLiveContexts() {
  static auto &contexts = *new std::unordered_map<Resource *, nb::handle>;
  return contexts;
}

/// Some hosts' deleters hang if they run while the interpreter shuts down, so a
/// context that is still alive at exit is never destroyed.
void leakLiveContexts() {
  for (auto [sentinel, context] : getLiveContexts())
    if (Py_REFCNT(context.ptr()) > 0)
      context.inc_ref();
}

/// Releases a resource when the host drops its buffer, with the context.
class ResourceOwner final : public Memory {
public:
  explicit ResourceOwner(Resource &resource) : resource(resource) {}
  ~ResourceOwner() override {
    getLiveContexts().erase(&resource);
    resource.release();
  }

private:
  Resource &resource;
};

nb::object makeBuffer(std::string_view bytes, std::shared_ptr<Memory> memory) {
  return exportBytes(Tensor::fromBytes(
      bytes.data(), static_cast<int64_t>(bytes.size()), std::move(memory)));
}

class PythonHost final : public Host {
public:
  using Host::Host;

  const CApi *getCApi() const override { return nullptr; }

  bool isTransient(const Context &context) const override {
    return nb::getattr(context.object, INTERNED("is_in_transient_scope"),
                       Py_False)
        .is(Py_True);
  }

  std::optional<TensorType> describe(const Ref &type) const override {
    nb::object found = getCallback(Callback::DescribeType)(ir, type.object);
    if (found.is_none())
      return std::nullopt;
    std::string element = fromText(nb::object(found[1]));
    return TensorType{nb::cast<Dims>(found[0]), findElementType(element),
                      isSignlessSpelling(element)};
  }

  Ref getAttributeType(const Ref &attribute) const override {
    return Ref::fromObject(getAttribute(attribute.object, INTERNED("type")));
  }

  Ref makeResource(const Context &context, TypeChoice type,
                   const std::string &key, Resource &resource,
                   bool isMutable) override {
    nb::object buffer =
        makeBuffer({resource.data, static_cast<size_t>(resource.size)},
                   std::make_shared<ResourceOwner>(resource));
    if (resource.name.empty())
      getLiveContexts()[&resource] = context.object;
    return Ref::fromObject(
        getAttribute(resourceClass, INTERNED("get_from_buffer"))(
            buffer, toText(key), resolveType(context, type), resource.alignment,
            isMutable, context.object));
  }

  Ref makeDense(const Context &context, TypeChoice type,
                std::string_view bytes) override {
    return Ref::fromHandle(getCallback(Callback::CreateDense)(
        ir, makeBuffer(bytes, nullptr), resolveType(context, type)));
  }

  bool isSplat(const Ref &dense) const override {
    return getAttribute(dense.object, INTERNED("is_splat")).is(Py_True);
  }

  Tensor readDense(const Context &context, const Ref &attribute,
                   const TensorType &type) override {
    // The host's buffer is wrong for some bools, and may throw for other types.
    const ElementType &element = *type.element;
    if ((element.isInteger() && !element.isSubByte()) || element.is("f16") ||
        element.is("f32") || element.is("f64")) {
      Py_buffer view;
      if (PyObject_GetBuffer(attribute.object.ptr(), &view, PyBUF_FULL_RO) ==
          0) {
        const void *data = view.buf;
        PyBuffer_Release(&view);
        return Tensor::fromBytes(data, 0, nullptr);
      }
      PyErr_Clear();
    }
    BytecodeScanner bytecode;
    std::string head;
    writeBytecode(createCarrier(context, attribute), [&](std::string_view piece,
                                                         nb::handle) {
      bytecode.feed(piece, [&](std::string_view part) { head += part; });
    });
    std::string_view data = bytecode.findDenseData(head);
    auto size = static_cast<int64_t>(data.size());
    Tensor stored = Tensor::allocate(getByteType(), {size});
    std::memcpy(stored.data, data.data(), data.size());
    stored.packed = type.element->bits == 1 &&
                    size < countElements(type.shape, *type.element);
    return stored;
  }

  std::string printAttribute(const Ref &attribute) const override {
    return getStr(attribute.object);
  }

  std::string printType(const Ref &type) const override {
    return getStr(type.object);
  }

  std::string printArray(const Context &context,
                         const std::vector<Ref> &elements) override {
    nb::list list;
    for (const Ref &element : elements)
      list.append(toPython(context, element, attributeClass));
    return getStr(ir.attr("ArrayAttr").attr("get")(list, context.object));
  }

  std::vector<Ref> parseArray(const Context &context,
                              const std::string &text) override {
    std::vector<Ref> elements;
    for (nb::handle element :
         attributeClass.attr("parse")(toText(text), context.object))
      elements.push_back(Ref::fromObject(element));
    return elements;
  }

  void writeBytecode(nb::handle op, const PieceSink &sink) const override {
    getCallback(Callback::WriteBytecode)(
        op, nb::cpp_function([&](const nb::bytes &piece) {
          sink({piece.c_str(), piece.size()}, piece);
        }));
  }

  ModuleScan<Ref> scanModule(nb::handle op,
                             const ScanOptions &options) override {
    nb::dict constantOps;
    for (const ConstantOpSpec &spec : options.constantOps)
      constantOps[toText(spec.operationName)] = spec.attributeNames;
    nb::object scan = getCallback(Callback::ScanModule)(ir, op, constantOps,
                                                        options.metadataName);
    auto convertUses = [&](const char *field) {
      std::vector<ModuleScan<Ref>::Use> result;
      for (nb::handle item : scan.attr(field)) {
        auto use = nb::borrow<nb::tuple>(item);
        Ref user{nullptr, nb::borrow(use[0])};
        Ref name{nullptr, nb::borrow(use[1])};
        result.push_back({user, name, Ref::fromObject(use[2])});
      }
      return result;
    };
    auto convertAttributes = [&](const char *field) {
      std::vector<Ref> result;
      for (nb::handle attribute : scan.attr(field))
        result.push_back(Ref::fromObject(attribute));
      return result;
    };
    return {convertUses("direct_uses"), convertUses("nested_uses"),
            convertUses("constants"),   convertUses("symbol_uses"),
            convertUses("metadata"),    convertAttributes("resources"),
            convertAttributes("opaque")};
  }

  void setAttribute(const Ref &op, const Ref &name,
                    const Ref &attribute) override {
    getAttribute(op.object, INTERNED("attributes"))[name.object] =
        attribute.object;
  }

  void appendGlobals(const Context & /*context*/, nb::handle module,
                     const nb::dict &values) override {
    getCallback(Callback::AppendGlobals)(ir, module, values);
  }

private:
  nb::object resolveType(const Context &context, TypeChoice type) const {
    if (type.given.object)
      return type.given.object;
    return getCallback(Callback::CreateTensorType)(
        ir, type.shape, type.element.name,
        type.element.kind == Kind::Float ? type.element.floatClass : "",
        context.object);
  }
};

} // namespace

std::unique_ptr<Host> makePythonHost(nb::handle ir, std::string package) {
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function(leakLiveContexts));
  return std::make_unique<PythonHost>(ir, std::move(package));
}

} // namespace mlir_weights
