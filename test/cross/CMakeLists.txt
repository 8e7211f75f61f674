# Builds only the Core library, which needs no Python, and the program that exercises it.
cmake_minimum_required(VERSION 3.26...4.5)
project(mlir-weights-cross LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
include_directories(../../include)
add_compile_options(-Wall -Wextra)
add_subdirectory(../../lib/Core Core)
add_executable(kernel-digests KernelDigests.cpp)
target_link_libraries(kernel-digests PRIVATE Core ${CMAKE_DL_LIBS})
