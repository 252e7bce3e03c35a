include(GoogleTest)

function(shardwise_configure_test target)
  shardwise_configure(${target})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  # Optimizing test code costs more time than it wins back.
  target_compile_options(${target} PRIVATE -Og)
endfunction()

file(GLOB support CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} support/*.cpp)
add_library(shardwise_test_support STATIC ${support})
shardwise_configure(shardwise_test_support)
shardwise_compile_by_folder(shardwise_test_support support/simulated_kernels.cpp)
target_include_directories(shardwise_test_support PRIVATE .)
target_link_libraries(shardwise_test_support PUBLIC shardwise hwy::hwy Threads::Threads)

# The simulation's checks, inlined into every access, would take minutes to compile.
set_source_files_properties(support/simulated_kernels.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDWISE_MATH=inline COMPILE_OPTIONS -O1)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(shardwise_tests ${tests})
shardwise_configure_test(shardwise_tests)
target_link_libraries(shardwise_tests PRIVATE shardwise_test_support GTest::gmock_main)
if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)  # clang-tidy cannot read what GCC has precompiled.
  target_precompile_headers(shardwise_tests PRIVATE
    <gmock/gmock.h> ${CMAKE_CURRENT_SOURCE_DIR}/support/training.h)
endif()
gtest_discover_tests(shardwise_tests
  DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)

# The engine's suite again, with its tensors on the simulated GPU. The GPU check reads the file.
# Left out are the tests of parts below the engine, and those that choose a device themselves.
string(JOIN ":" engine_suite
  -Kernels* RuleKernels.* SignKernels.* ScalarConversion.* *AcrossInstructionSets* ExactSum.* Layout.*
  DeviceMesh.* Owners.* ThreadRanks.* Transports/* *SharedMemory* DiskStore.* MappedStore.* CheckpointCrash.* CheckpointDamage.*
  CheckpointScale.* SafetensorsHeader.* Cpu/* Simulated*)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/engine-suite.txt ${engine_suite})
if(NOT SHARDWISE_SANITIZE)  # There it would take minutes, and the offload tests cover the same code.
  # These are slow there, and the offload tests give their kernels and checkpoints the CPU's bits.
  string(JOIN ":" too_slow Rules/CompactRules.* Checkpoint.EveryPlacementLoadsEveryOther
    SameMaths/EveryOption.MatchesInMixedDtypesEverywhere/*)
  foreach(shard 0 1)
    add_test(NAME Simulated.EngineSuite${shard}
      COMMAND shardwise_tests --gtest_brief=1 --gtest_filter=${engine_suite}:Cuda/*:${too_slow})
    set_tests_properties(Simulated.EngineSuite${shard} PROPERTIES TIMEOUT 600 COST 100 ENVIRONMENT
      "SHARDWISE_TEST_DEVICE=simulated;GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard}")
  endforeach()
endif()

if(SHARDWISE_HAS_CUDA)
  add_test(NAME Cuda.CompiledKernelsRoundAsTheCpuDoes COMMAND ${CMAKE_COMMAND}
    -D nvcc=${CMAKE_CUDA_COMPILER} -D root=${PROJECT_SOURCE_DIR}
    "-D options=$<JOIN:$<TARGET_PROPERTY:shardwise_kernels,COMPILE_OPTIONS>, >"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/ptx_test.cmake)
endif()

add_subdirectory(schedule)

if(SHARDWISE_MPI)
  add_subdirectory(mpi)
endif()
