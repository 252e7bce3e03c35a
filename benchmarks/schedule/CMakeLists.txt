# The tests in tests/cpp/schedule use the same recorder as the benchmark.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(REMOVE_ITEM sources main.cpp)
add_library(shardwise_schedule STATIC ${sources})
add_executable(bench_schedule main.cpp)
foreach(target shardwise_schedule bench_schedule)
  shardwise_configure(${target})
  # The time goes into the engine, so optimizing these would only slow the build.
  target_compile_options(${target} PRIVATE -Og)
endforeach()
target_include_directories(shardwise_schedule PUBLIC ${PROJECT_SOURCE_DIR}/benchmarks)
target_link_libraries(shardwise_schedule PUBLIC shardwise)
target_link_libraries(bench_schedule PRIVATE shardwise_schedule)
