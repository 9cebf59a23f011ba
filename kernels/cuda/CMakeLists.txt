# An older nvcc would fail on the architectures below, so it is asked for its version first.
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE about)
if(NOT about MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  message(WARNING "nvcc is older than 12, so bitfold will have no CUDA kernels.")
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
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
install(TARGETS _cuda LIBRARY DESTINATION bitfold)
