add_executable(runner runner.cc ../../kernels/cpu/ffi.cc)
target_include_directories(runner SYSTEM PRIVATE "${jaxlib}/include")
target_link_libraries(runner PRIVATE core)

add_executable(pool_test pool_test.cc ../../kernels/cpu/lookahead.cc ../../kernels/cpu/pool.cc)
target_include_directories(pool_test PRIVATE ../../kernels/cpu)
target_link_libraries(pool_test PRIVATE Threads::Threads)
