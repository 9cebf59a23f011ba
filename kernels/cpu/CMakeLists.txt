# The arithmetic and the threads, which know nothing of XLA.
add_library(common OBJECT attention.cc cores.cc delta_rule.cc depthwise.cc lookahead.cc lookup.cc
  matmul.cc nearest.cc outer_products.cc paged_attention.cc pool.cc router.cc rows.cc sampling.cc
  targets.cc trellis.cc)
add_library(core INTERFACE)
target_sources(core INTERFACE $<TARGET_OBJECTS:common>)
target_include_directories(core INTERFACE .)
target_link_libraries(core INTERFACE Threads::Threads)

# Compiles a source for one instruction set. targets.cc chooses at run time.
function(add_target name source)
  add_library(${name} OBJECT simd/${source}.cc)
  target_include_directories(${name} PRIVATE .)
  target_compile_definitions(${name} PRIVATE BITFOLD_TARGET=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  # GCC 12 warns about its own AVX-512 header.
  target_compile_options(${name} PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
  target_sources(core INTERFACE $<TARGET_OBJECTS:${name}>)
endfunction()

# Sets `knows_recent_sets`. An assembler may be older than its compiler, so both are tried.
include(CheckCXXSourceCompiles)
function(check_instructions flags instructions)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  set(CMAKE_REQUIRED_FLAGS "${flags}")
  check_cxx_source_compiles("void f() { asm(\"${instructions}\"); }" knows_recent_sets)
endfunction()

add_target(portable target)
add_target(amx_loops amx)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_target(avx2 target ${avx2_flags})
  add_target(avx512 target ${avx512_flags})
  add_target(avx512vnni target ${avx512_flags} -mavx512vnni)
  add_target(vbmi vbmi ${avx512_flags} -mavx512vnni -mavx512vbmi -Wno-unused-function)
  check_instructions("-mavxvnni -mamx-tile -mamx-int8" "{vex} vpdpbusd %ymm0, %ymm0, %ymm0")
  if(knows_recent_sets)
    add_target(avxvnni target ${avx2_flags} -mavxvnni)
    add_target(amx amx ${avx512_flags} -mamx-tile -mamx-int8)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(dot_products -march=armv8.2-a+dotprod)
  if(using_zig)
    set(dot_products -mcpu=generic+v8_2a+dotprod)
  endif()
  if(APPLE)
    add_target(neon target)  # Every Apple CPU has dot products.
  else()
    add_target(neon target ${dot_products})
  endif()
  check_instructions(${dot_products}+i8mm "smmla v0.4s, v0.16b, v0.16b")
  if(knows_recent_sets)
    add_target(i8mm i8mm ${dot_products}+i8mm)
  endif()
endif()
if(knows_recent_sets)
  target_compile_definitions(common PRIVATE BITFOLD_RECENT_SETS)
endif()

add_library(_kernels SHARED ffi.cc)  # ctypes loads it. Zig cannot link a module for macOS.
set_target_properties(_kernels PROPERTIES PREFIX "" SUFFIX ".so" NO_SONAME ON)
target_include_directories(_kernels SYSTEM PRIVATE "${jaxlib}/include")
target_link_libraries(_kernels PRIVATE core)
install(TARGETS _kernels LIBRARY DESTINATION bitfold)
