# Installed libraries are used first; otherwise a pinned release is downloaded.
include(FetchContent)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

if(SHARDWISE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
  if(NOT MPI_FOUND)
    message(FATAL_ERROR "MPI was not found. Install it, or configure with -DSHARDWISE_MPI=OFF.")
  endif()
endif()

find_package(hwy 1.0 CONFIG QUIET)
if(NOT hwy_FOUND)
  set(HWY_ENABLE_CONTRIB OFF CACHE BOOL "")
  set(HWY_ENABLE_EXAMPLES OFF CACHE BOOL "")
  set(HWY_ENABLE_TESTS OFF CACHE BOOL "")
  if(SKBUILD)
    set(HWY_ENABLE_INSTALL OFF CACHE BOOL "")
  endif()
  FetchContent_Declare(hwy
    GIT_REPOSITORY https://github.com/google/highway.git GIT_TAG 1.0.3 GIT_SHALLOW ON SYSTEM)
  FetchContent_MakeAvailable(hwy)
  if(NOT TARGET hwy::hwy)
    # Not an alias, which install(EXPORT) would follow to a target that nothing exports.
    add_library(hwy::hwy INTERFACE IMPORTED)
    target_link_libraries(hwy::hwy INTERFACE hwy)
  endif()
endif()

# Sets `variable` to the folder that holds `header`, for a library that is used as headers alone.
function(shardwise_find_headers variable header name repository tag folder)
  find_path(${variable} ${header})
  if(NOT ${variable})
    FetchContent_Declare(${name}
      GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON SOURCE_SUBDIR no-build)
    FetchContent_MakeAvailable(${name})
    set(${variable} ${${name}_SOURCE_DIR}/${folder} PARENT_SCOPE)
  endif()
endfunction()

shardwise_find_headers(XXHASH_INCLUDE_DIR xxhash.h
  xxhash https://github.com/Cyan4973/xxHash.git v0.8.1 .)
shardwise_find_headers(JSON_INCLUDE_DIR nlohmann/json.hpp
  json https://github.com/nlohmann/json.git v3.11.2 include)

if(SHARDWISE_TESTS)
  set(INSTALL_GTEST OFF CACHE BOOL "")
  FetchContent_Declare(GTest
    GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG release-1.12.1 GIT_SHALLOW ON
    SYSTEM FIND_PACKAGE_ARGS CONFIG)
  FetchContent_MakeAvailable(GTest)
endif()
