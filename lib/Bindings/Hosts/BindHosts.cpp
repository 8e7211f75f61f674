#include "Module.h"

#include "Hosts/Discovery.h"

#include <nanobind/stl/vector.h>

#include <stdexcept>

using namespace nanobind::literals;

/// In Python, a C API handle is its pointer as an int, and None if it is null.
template <typename Tag>
struct nanobind::detail::type_caster<mlir_weights::Handle<Tag>> {
  NB_TYPE_CASTER(mlir_weights::Handle<Tag>, const_name("int"))

  // NOLINTNEXTLINE(readability-identifier-naming): nanobind's interface.
  bool from_python(handle source, uint32_t /*flags*/,
                   cleanup_list * /*cleanup*/) noexcept {
    const bool isInteger = PyLong_CheckExact(source.ptr());
    value.ptr = isInteger ? PyLong_AsVoidPtr(source.ptr()) : nullptr;
    return isInteger || source.is_none();
  }

  // NOLINTNEXTLINE(readability-identifier-naming): nanobind's interface.
  static handle from_cpp(Value source, rv_policy /*policy*/,
                         cleanup_list * /*cleanup*/) noexcept {
    return source.ptr ? handle(PyLong_FromVoidPtr(source.ptr))
                      : none().release();
  }
};

namespace mlir_weights {
namespace {

/// The `Editor` protocol of the package, through the C API. It checks nothing.
struct CApiEditor {
  Context context;
  const CApi &api;
  /// Older bindings track their live operations, and must see each erasure.
  bool erasesThroughPython;

  MlirBlock getEntryBlock(MlirOperation op) const {
    return api.mlirRegionGetFirstBlock(api.mlirOperationGetRegion(op, 0));
  }

  nb::str toName(MlirIdentifier name) const {
    return toText(unwrap(api.mlirIdentifierStr(name)));
  }

  template <typename Owner>
  static nb::list listValues(Owner owner, intptr_t (*getCount)(Owner),
                             MlirValue (*get)(Owner, intptr_t)) {
    nb::list values;
    for (intptr_t i = 0, n = getCount(owner); i < n; ++i)
      values.append(get(owner, i));
    return values;
  }

  template <typename Result>
  Result parse(Result (*parser)(MlirContext, MlirStringRef),
               const nb::str &text) const {
    std::string source = fromText(text);
    Result result = parser(context.handle, wrap(source));
    if (!result.ptr)
      throw std::invalid_argument(context.host.package + " cannot parse " +
                                  source);
    return result;
  }

  MlirOperation createOperation(const nb::str &name,
                                const std::vector<MlirType> &resultTypes,
                                const std::vector<MlirValue> &operands,
                                const nb::dict &attributes,
                                MlirOperation anchor, bool isAfter,
                                nb::list undoLog, nb::handle erase) const {
    std::vector<MlirNamedAttribute> named;
    for (auto [key, value] : attributes)
      named.push_back(
          {api.mlirIdentifierGet(context.handle, wrap(fromText(key))),
           nb::cast<MlirAttribute>(value)});
    const std::string operationName = fromText(name);
    MlirOperationState state = api.mlirOperationStateGet(
        wrap(operationName), api.mlirOperationGetLocation(anchor));
    if (!resultTypes.empty())
      api.mlirOperationStateAddResults(&state, resultTypes.size(),
                                       resultTypes.data());
    if (!operands.empty())
      api.mlirOperationStateAddOperands(&state, operands.size(),
                                        operands.data());
    if (!named.empty())
      api.mlirOperationStateAddAttributes(&state, named.size(), named.data());
    MlirOperation op = api.mlirOperationCreate(&state);
    (isAfter ? api.mlirBlockInsertOwnedOperationAfter
             : api.mlirBlockInsertOwnedOperationBefore)(
        api.mlirOperationGetBlock(anchor), anchor, op);
    undoLog.append(nb::make_tuple(erase, op));
    return op;
  }
};

void bindEditorQueries(nb::class_<CApiEditor> &editor) {
  using Self = const CApiEditor &;
  editor
      .def("wrap_operation",
           [](Self self, MlirOperation op) {
             return self.context.host.operations.create(self.context, op.ptr);
           })
      .def("wrap_attribute",
           [](Self self, MlirAttribute attribute) {
             return self.context.host.attributes.create(self.context,
                                                        attribute.ptr);
           })
      .def("wrap_type",
           [](Self self, MlirType type) {
             return self.context.host.types.create(self.context, type.ptr);
           })
      .def("unwrap",
           [](Self, nb::handle object) {
             return getHandle<MlirAttribute>(object);
           })
      .def("list_operations",
           [](Self self, MlirOperation root) {
             return listOperations(self.api, root);
           })
      .def("get_name",
           [](Self self, MlirOperation op) {
             return self.toName(self.api.mlirOperationGetName(op));
           })
      .def("get_parent",
           [](Self self, MlirOperation op) {
             return self.api.mlirOperationGetParentOperation(op);
           })
      .def("get_entry_block", &CApiEditor::getEntryBlock)
      .def("get_first_operation",
           [](Self self, MlirOperation op) {
             MlirBlock block = self.getEntryBlock(op);
             return block.ptr ? self.api.mlirBlockGetFirstOperation(block)
                              : MlirOperation{};
           })
      .def("get_attribute",
           [](Self self, MlirOperation op, const nb::str &name) {
             return self.api.mlirOperationGetAttributeByName(
                 op, wrap(fromText(name)));
           })
      .def("get_attributes",
           [](Self self, MlirOperation op) {
             nb::dict result;
             for (intptr_t i = 0,
                           n = self.api.mlirOperationGetNumAttributes(op);
                  i < n; ++i) {
               MlirNamedAttribute named =
                   self.api.mlirOperationGetAttribute(op, i);
               result[self.toName(named.name)] = named.attribute;
             }
             return result;
           })
      .def("get_operands",
           [](Self self, MlirOperation op) {
             return CApiEditor::listValues(op,
                                           self.api.mlirOperationGetNumOperands,
                                           self.api.mlirOperationGetOperand);
           })
      .def("get_results",
           [](Self self, MlirOperation op) {
             return CApiEditor::listValues(op,
                                           self.api.mlirOperationGetNumResults,
                                           self.api.mlirOperationGetResult);
           })
      .def("get_arguments",
           [](Self self, MlirOperation op) {
             return CApiEditor::listValues(self.getEntryBlock(op),
                                           self.api.mlirBlockGetNumArguments,
                                           self.api.mlirBlockGetArgument);
           })
      .def("get_uses",
           [](Self self, MlirValue value) {
             nb::list uses;
             for (MlirOpOperand use = self.api.mlirValueGetFirstUse(value);
                  use.ptr; use = self.api.mlirOpOperandGetNextUse(use))
               uses.append(
                   nb::make_tuple(self.api.mlirOpOperandGetOwner(use),
                                  self.api.mlirOpOperandGetOperandNumber(use)));
             return uses;
           })
      .def("get_defining_operation",
           [](Self self, MlirValue value) {
             return self.api.mlirValueIsAOpResult(value)
                        ? self.api.mlirOpResultGetOwner(value)
                        : MlirOperation{};
           })
      .def("get_type",
           [](Self self, MlirValue value) {
             return self.api.mlirValueGetType(value);
           })
      .def("get_attribute_type",
           [](Self self, MlirAttribute attribute) {
             return self.api.mlirAttributeGetType(attribute);
           })
      .def("format_attribute",
           [](Self self, MlirAttribute attribute) {
             return toText(printAttribute(self.api, attribute));
           })
      .def("format_type",
           [](Self self, MlirType type) {
             return toText(printType(self.api, type));
           })
      .def("parse_attribute",
           [](Self self, const nb::str &text) {
             return self.parse(self.api.mlirAttributeParseGet, text);
           })
      .def("parse_type",
           [](Self self, const nb::str &text) {
             return self.parse(self.api.mlirTypeParseGet, text);
           })
      .def("create_string",
           [](Self self, const nb::str &text) {
             return self.api.mlirStringAttrGet(self.context.handle,
                                               wrap(fromText(text)));
           })
      .def(
          "read_string",
          [](Self self, MlirAttribute attribute) -> nb::object {
            if (!attribute.ptr || !self.api.mlirAttributeIsAString(attribute))
              return nb::none();
            return toText(unwrap(self.api.mlirStringAttrGetValue(attribute)));
          },
          "attribute"_a.none());
}

void bindEditorMutations(nb::class_<CApiEditor> &editor) {
  using Self = const CApiEditor &;
  editor
      .def(
          "set_attribute",
          [](Self self, MlirOperation op, const nb::str &name,
             MlirAttribute value) {
            if (value.ptr)
              self.api.mlirOperationSetAttributeByName(op, wrap(fromText(name)),
                                                       value);
            else
              self.api.mlirOperationRemoveAttributeByName(op,
                                                          wrap(fromText(name)));
          },
          "op"_a, "name"_a, "value"_a.none())
      .def("set_type",
           [](Self self, MlirValue value, MlirType type) {
             self.api.mlirValueSetType(value, type);
           })
      .def("set_operands",
           [](Self self, const nb::list &uses, MlirValue value) {
             for (nb::handle item : uses) {
               auto use = nb::borrow<nb::tuple>(item);
               self.api.mlirOperationSetOperand(nb::cast<MlirOperation>(use[0]),
                                                nb::cast<intptr_t>(use[1]),
                                                value);
             }
           })
      .def("create_operation", &CApiEditor::createOperation)
      .def("append_argument",
           [](Self self, MlirOperation op, MlirType type, nb::list undoLog,
              nb::handle erase) {
             MlirBlock block = self.getEntryBlock(op);
             undoLog.append(nb::make_tuple(
                 erase, block, self.api.mlirBlockGetNumArguments(block)));
             return self.api.mlirBlockAddArgument(
                 block, type, self.api.mlirOperationGetLocation(op));
           })
      .def("erase_argument",
           [](Self self, MlirBlock block, unsigned index) {
             self.api.mlirBlockEraseArgument(block, index);
           })
      .def("erase_operation", [](Self self, MlirOperation op) {
        if (self.erasesThroughPython)
          callMethod(self.context.host.operations.create(self.context, op.ptr),
                     INTERNED("erase"));
        else
          self.api.mlirOperationDestroy(op);
      });
}

} // namespace

void bindHosts(nb::module_ &module) {
  nb::class_<CApiEditor> editor(module, "CApiEditor");
  bindEditorQueries(editor);
  bindEditorMutations(editor);
  module.def("create_c_api_editor", [](nb::handle owner) -> nb::object {
    Context context = getContext(owner);
    const CApi *api = context.host.getCApi();
    if (!api)
      return nb::none();
    return nb::cast(new CApiEditor{context, *api,
                                   nb::hasattr(context.object,
                                               "_get_live_operation_count")},
                    nb::rv_policy::take_ownership);
  });
  module.def(
      "choose_context",
      [](nb::handle context) {
        return chooseContext(context, nb::none()).object;
      },
      "context"_a.none());
  module.def(
      "get_bindings",
      [](nb::handle object) { return nb::borrow(getContext(object).host.ir); },
      "object"_a.none());
  module.def("append_globals", [](nb::handle target, const nb::dict &values) {
    Context context = getContext(target);
    context.host.appendGlobals(context, target, values);
  });
  module.def("get_address", [](nb::handle op) {
    return reinterpret_cast<uintptr_t>(getHandle<MlirOperation>(op).ptr);
  });
  module.def("describe_type", [](nb::handle type) -> nb::object {
    std::optional<TensorType> found =
        getContext(type).host.describe(Ref::fromObject(type));
    if (!found || !found->element)
      return nb::none();
    return nb::make_tuple(nb::tuple(nb::cast(found->shape)),
                          found->element->name);
  });
}

} // namespace mlir_weights
