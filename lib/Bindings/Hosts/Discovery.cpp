#include "Hosts/Discovery.h"

#include <algorithm>
#include <list>
#include <stdexcept>

namespace mlir_weights {
namespace {

/// A list, as another thread may add a host while Python runs in a loop on it.
using Hosts = std::list<std::unique_ptr<Host>>;

/// The hosts that have been imported. The list is refreshed when the size of
/// `sys.modules` changes. That can miss an import, so a failing lookup passes
/// `forceRefresh`.
const Hosts &getLoadedHosts(bool forceRefresh = false) {
  static auto &hosts = *new Hosts;
  static Py_ssize_t lastModuleCount = 0;
  Py_ssize_t modules = PyDict_Size(PyImport_GetModuleDict());
  if (modules == lastModuleCount && !forceRefresh)
    return hosts;
  for (nb::handle found : getCallback(Callback::FindLoadedHosts)()) {
    nb::object ir = found[0];
    auto isKnown = [&] {
      return std::any_of(hosts.begin(), hosts.end(),
                         [&](const auto &host) { return host->ir.is(ir); });
    };
    if (isKnown())
      continue;
    std::string package = fromText(nb::object(found[1]));
    auto api = CApi::load(fromText(nb::object(found[2])).c_str());
    auto host = api ? makeCApiHost(ir, package, std::move(api))
                    : makePythonHost(ir, package);
    if (!isKnown())
      hosts.push_back(std::move(host));
  }
  lastModuleCount = modules;
  return hosts;
}

Context makeContext(Host &host, nb::object object) {
  auto handle = getHandle<MlirContext>(object);
  return {host, std::move(object), handle};
}

Host *requireHost(nb::handle object, const nb::handle Host::*member) {
  if (Host *host = findHost(object, member))
    return host;
  getLoadedHosts(/*forceRefresh=*/true);
  return findHost(object, member);
}

Context getCurrentContext() {
  for (bool forceRefresh : {false, true}) {
    Host *chosen = nullptr;
    nb::object context;
    for (const auto &host : getLoadedHosts(forceRefresh)) {
      nb::object current =
          getAttribute(host->contextClass, INTERNED("current"));
      if (current.is_none())
        continue;
      if (chosen)
        throw std::invalid_argument(
            "both " + chosen->package + " and " + host->package +
            " have a current context. Pass context= to choose one.");
      chosen = host.get();
      context = std::move(current);
    }
    if (chosen)
      return makeContext(*chosen, std::move(context));
  }
  throw std::runtime_error("there is no current MLIR context. Pass context=, "
                           "or make the call inside `with ir.Context():`.");
}

Context getOwningContext(Host &host, nb::handle object) {
  return makeContext(host, getAttribute(object, INTERNED("context")));
}

} // namespace

Host *findHost(nb::handle object, const nb::handle Host::*member) {
  for (const auto &host : getLoadedHosts())
    if (isInstance(object, (*host).*member))
      return host.get();
  return nullptr;
}

Context getContext(nb::handle object) {
  for (auto member : {&Host::attributeClass, &Host::operationClass,
                      &Host::moduleClass, &Host::typeClass})
    if (Host *host = findHost(object, member))
      return getOwningContext(*host, object);
  if (Host *host = requireHost(object, &Host::contextClass))
    return makeContext(*host, nb::borrow(object));
  throwTypeError("expected an MLIR module or operation, got " +
                 getTypeName(object));
}

Context chooseContext(nb::handle context, nb::handle type) {
  Host *host =
      context.is_none() ? nullptr : requireHost(context, &Host::contextClass);
  if (!host && !context.is_none())
    throwTypeError("context= must be an MLIR Context, got " +
                   getTypeName(context));
  if (type.is_none())
    return host ? makeContext(*host, nb::borrow(context)) : getCurrentContext();

  Host *typeHost = requireHost(type, &Host::typeClass);
  if (!typeHost)
    throwTypeError("type= must be a shaped MLIR type, got " + getRepr(type) +
                   ". To convert the values, use dtype=.");
  Context owner = getOwningContext(*typeHost, type);
  if (host && host != typeHost)
    throw std::invalid_argument(
        "the type " + getStr(type) + " is from " + typeHost->package +
        " and the context is from " + host->package +
        ". Build the type with the context's own bindings.");
  if (host && getHandle<MlirContext>(context).ptr != owner.handle.ptr)
    throw std::invalid_argument("the type " + getStr(type) +
                                " belongs to another context than context=. "
                                "Build it in that context.");
  return owner;
}

} // namespace mlir_weights
