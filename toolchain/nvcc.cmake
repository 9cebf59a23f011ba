# Finds an nvcc of version 12 or later: the machine's, or else the one in `nvidia-cuda-nvcc`, if
# Python has that. An older one would fail on Hopper.
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE about)
  if(NOT about MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
    message(WARNING "${CMAKE_CUDA_COMPILER} is older than 12, and is not used.")
    set(CMAKE_CUDA_COMPILER NOTFOUND)
  endif()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import nvidia.cu13; print(nvidia.cu13.__path__[0])"
    OUTPUT_VARIABLE toolkit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(toolkit AND EXISTS "${toolkit}/bin/nvcc")
    set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc")
    # This nvcc looks for its libraries in lib64. The first line is for CMake's checks of it.
    set(ENV{LIBRARY_PATH} "${toolkit}/lib:$ENV{LIBRARY_PATH}")
    link_directories("${toolkit}/lib")
  endif()
endif()
