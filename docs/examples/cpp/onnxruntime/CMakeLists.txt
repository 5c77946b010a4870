cmake_minimum_required(VERSION 3.18)
project(detect LANGUAGES CXX)

# Not every build of ONNX Runtime has a CMake package, and each keeps its headers elsewhere.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime)
if(NOT ONNXRUNTIME_INCLUDE_DIR OR NOT ONNXRUNTIME_LIBRARY)
  message(FATAL_ERROR "ONNX Runtime was not found. Set CMAKE_PREFIX_PATH to where it is installed.")
endif()

add_executable(detect main.cpp)
target_compile_features(detect PRIVATE cxx_std_17)
target_include_directories(detect PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(detect PRIVATE ${ONNXRUNTIME_LIBRARY})

# conda-forge's build needs the libstdc++ that lies beside it, which may be newer than the system's.
get_filename_component(ONNXRUNTIME_LIBRARY_DIR ${ONNXRUNTIME_LIBRARY} DIRECTORY)
target_link_directories(detect PRIVATE ${ONNXRUNTIME_LIBRARY_DIR})
