include(../../toolchain/nvcc.cmake)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()

# Machine code for Ampere and Hopper, and PTX for what came after. CUDAARCHS chooses others.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)

# The CUDA runtime is linked in, so the library loads on a machine that has none.
file(GLOB kernels CONFIGURE_DEPENDS *.cu)
add_library(_cuda MODULE ffi.cc ${kernels})
set_target_properties(_cuda PROPERTIES
  PREFIX "" SUFFIX ".so" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_include_directories(_cuda PRIVATE . gpu)
target_include_directories(_cuda SYSTEM PRIVATE "${jaxlib}/include")
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
install(TARGETS _cuda LIBRARY DESTINATION bitfold)
