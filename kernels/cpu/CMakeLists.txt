# The arithmetic and the threads, which know nothing of XLA.
add_library(common OBJECT attention.cc depthwise.cc lookahead.cc lookup.cc matmul.cc nearest.cc pool.cc
  rows.cc targets.cc)
add_library(core INTERFACE)
target_sources(core INTERFACE $<TARGET_OBJECTS:common>)
target_include_directories(core INTERFACE .)
target_link_libraries(core INTERFACE Threads::Threads)

# One source, compiled once for each instruction set. targets.cc chooses at run time.
function(add_target name)
  add_library(${name} OBJECT simd/target.cc)
  target_include_directories(${name} PRIVATE .)
  target_compile_definitions(${name} PRIVATE BITFOLD_TARGET=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  # GCC 12 warns about its own AVX-512 header.
  target_compile_options(${name} PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
  target_sources(core INTERFACE $<TARGET_OBJECTS:${name}>)
endfunction()

add_target(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_target(avx2 ${avx2_flags})
  add_target(avx512 ${avx512_flags})
  add_target(avx512vnni ${avx512_flags} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  if(APPLE)
    add_target(neon)  # Every Apple CPU has dot products.
  elseif(using_zig)
    add_target(neon -mcpu=generic+v8_2a+dotprod)
  else()
    add_target(neon -march=armv8.2-a+dotprod)
  endif()
endif()

add_library(_kernels SHARED ffi.cc)  # ctypes loads it. Zig cannot link a module for macOS.
set_target_properties(_kernels PROPERTIES PREFIX "" SUFFIX ".so" NO_SONAME ON)
target_include_directories(_kernels SYSTEM PRIVATE "${jaxlib}/include")
target_link_libraries(_kernels PRIVATE core)
install(TARGETS _kernels LIBRARY DESTINATION bitfold)
