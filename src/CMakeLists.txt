file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(FILTER sources EXCLUDE REGEX "^(comm/mpi.cpp|backend/cuda/)")
add_library(shardwise STATIC ${sources} backend/cuda/platform.cpp)
add_library(shardwise::shardwise ALIAS shardwise)
shardwise_configure(shardwise)
target_include_directories(shardwise PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(shardwise SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${JSON_INCLUDE_DIR})
target_compile_definitions(shardwise PRIVATE SHARDWISE_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardwise PRIVATE hwy::hwy OpenMP::OpenMP_CXX Threads::Threads)
# Highway includes these once for each instruction set.
shardwise_compile_by_folder(shardwise
  backend/cpu/kernels.cpp backend/cpu/compact_kernels.cpp backend/cpu/int8_kernels.cpp)

if(SHARDWISE_HAS_CUDA)
  add_library(shardwise_kernels OBJECT backend/cuda/launch.cu)
  target_include_directories(shardwise_kernels PRIVATE . ${PROJECT_SOURCE_DIR}/include)
  set_target_properties(shardwise_kernels PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
  # As on the CPU, no fused multiply-add. Kernels call the standard library's constexpr functions.
  target_compile_options(shardwise_kernels PRIVATE
    --fmad=false --expt-relaxed-constexpr --Werror=cross-execution-space-call)
  target_sources(shardwise PRIVATE backend/cuda/runtime.cpp $<TARGET_OBJECTS:shardwise_kernels>)
  # The static runtime looks for a driver only when it is first called.
  target_link_libraries(shardwise PRIVATE CUDA::cudart_static)
else()
  target_sources(shardwise PRIVATE backend/cuda/missing.cpp)
endif()

# A library of its own, so that the Python wheel needs no MPI.
if(SHARDWISE_MPI)
  add_library(shardwise_mpi STATIC comm/mpi.cpp)
  add_library(shardwise::mpi ALIAS shardwise_mpi)
  set_target_properties(shardwise_mpi PROPERTIES EXPORT_NAME mpi)
  shardwise_configure(shardwise_mpi)
  target_link_libraries(shardwise_mpi PUBLIC shardwise MPI::MPI_CXX)
endif()
