file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(Mlir STATIC ${sources})
target_link_libraries(Mlir PUBLIC Core ${CMAKE_DL_LIBS})
