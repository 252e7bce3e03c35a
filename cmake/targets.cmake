# The settings that every target of this project shares.
function(shardwise_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  # A fused multiply-add rounds differently, and the compiler would choose where to use one.
  target_compile_options(${target} PRIVATE -ffp-contract=off -Wall -Wextra -Wshadow)
  if(SHARDWISE_WERROR)
    target_compile_options(${target} PRIVATE -Werror)
  endif()
  if(SHARDWISE_SANITIZE)
    target_compile_options(${target} PRIVATE
      -fsanitize=${SHARDWISE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=${SHARDWISE_SANITIZE})
  endif()
endfunction()

# Compiles the sources of each folder as one file, but for those listed after the target. They share
# most headers and templates, so this is much faster. Tools need a command for each file.
function(shardwise_compile_by_folder target)
  if(CMAKE_EXPORT_COMPILE_COMMANDS)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  list(REMOVE_ITEM sources ${ARGN})
  foreach(source IN LISTS sources)
    get_filename_component(folder ${source} DIRECTORY)
    string(MAKE_C_IDENTIFIER "in/${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
