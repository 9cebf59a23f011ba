include(../../toolchain/nvcc.cmake)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()

# Machine code for Ampere and Hopper, and PTX for what came after. CUDAARCHS chooses others.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
  # A later GPU in this machine gets its own, or its driver would compile them on first use.
  execute_process(
    COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE cards ERROR_QUIET)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
  if(cards MATCHES "([1-9][0-9])\\.([0-9])")
    set(later "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    if(known MATCHES "sm_${later}")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${later}-real)
    endif()
  endif()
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
