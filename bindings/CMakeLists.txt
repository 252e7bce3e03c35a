find_package(Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
shardwise_configure(_core)
shardwise_compile_by_folder(_core)
target_include_directories(_core PRIVATE .)
target_link_libraries(_core PRIVATE shardwise)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION shardwise)

  nanobind_add_stub(_core_stub
    MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION shardwise)

  file(GLOB nanobind_license ${nanobind_ROOT}/../../nanobind-*.dist-info/licenses/LICENSE)
  install(FILES ${nanobind_license} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/nanobind)

  get_target_property(hwy_type hwy::hwy TYPE)
  if(SHARDWISE_PORTABLE)
    # Old systems lack parts of C++20's library. Ours is hidden, so that it never meets PyTorch's.
    file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/exports.map "{ global: PyInit__core; local: *; };")
    target_link_options(_core PRIVATE
      -static-libstdc++ LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
    install(FILES ${hwy_SOURCE_DIR}/LICENSE DESTINATION ${SKBUILD_METADATA_DIR}/licenses/highway)
  elseif(hwy_FOUND AND hwy_type STREQUAL "SHARED_LIBRARY")
    # Even a local wheel carries Highway, so that it outlives the packages that built it.
    set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")
    # install() would copy a symbolic link as a link.
    get_target_property(hwy_location hwy::hwy LOCATION)
    file(REAL_PATH ${hwy_location} hwy_file)
    install(FILES ${hwy_file} DESTINATION shardwise RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy>)
  endif()
endif()
