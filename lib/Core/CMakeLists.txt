find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(Core STATIC ${sources})
target_link_libraries(Core PUBLIC Threads::Threads)

# One build of the kernels for each instruction set. Dispatch.cpp chooses.
function(add_kernels name vector_bytes)
  add_library(Kernels_${name} OBJECT Kernels/Kernels.cpp)
  target_compile_definitions(Kernels_${name} PRIVATE
    KERNELS_NAME=${name} KERNELS_WIDTH=${vector_bytes})
  target_compile_options(Kernels_${name} PRIVATE
    -fno-trapping-math -ffp-contract=off -fopenmp-simd ${ARGN})
  target_sources(Core PRIVATE $<TARGET_OBJECTS:Kernels_${name}>)
endfunction()

add_kernels(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 32 -mavx2 -mf16c)
  add_kernels(avx512 64
    -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()
