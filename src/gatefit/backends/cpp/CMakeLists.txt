cmake_minimum_required(VERSION 3.14)
project(@NAME@_emulator CXX)

add_library(gatefit_@NAME@ INTERFACE)
add_library(gatefit::@NAME@ ALIAS gatefit_@NAME@)
target_include_directories(gatefit_@NAME@ INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_features(gatefit_@NAME@ INTERFACE cxx_std_17)

# A project that takes this one in with add_subdirectory gets only the library.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  add_executable(check_vectors main.cpp)
  target_link_libraries(check_vectors PRIVATE gatefit::@NAME@)
  enable_testing()
  add_test(NAME vectors COMMAND check_vectors "${CMAKE_CURRENT_SOURCE_DIR}/vectors.txt")
endif()
