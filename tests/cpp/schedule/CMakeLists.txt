# These put a GPU of their own in CUDA's place, so they stay out of the suite that runs on any device.
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(shardwise_schedule_tests ${tests})
shardwise_configure_test(shardwise_schedule_tests)
target_link_libraries(shardwise_schedule_tests PRIVATE shardwise_schedule GTest::gmock_main)
gtest_discover_tests(shardwise_schedule_tests
  DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
