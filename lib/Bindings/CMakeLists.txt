find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
# A private domain shares no nanobind types with a host.
nanobind_add_module(_native
  STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN mlir_weights ${sources})
target_include_directories(_native PRIVATE .)
target_link_libraries(_native PRIVATE Mlir)
install(TARGETS _native LIBRARY DESTINATION mlir_weights)
