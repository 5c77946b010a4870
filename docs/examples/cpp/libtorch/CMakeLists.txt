cmake_minimum_required(VERSION 3.18)
project(detect LANGUAGES CXX)

# find_package(Torch) would demand a CUDA toolkit for PyPI's build of torch, which is not needed.
find_path(TORCH_INCLUDE_DIR torch/csrc/inductor/aoti_package/model_package_loader.h)
find_library(TORCH_CPU_LIBRARY torch_cpu)
find_library(C10_LIBRARY c10)
if(NOT TORCH_INCLUDE_DIR OR NOT TORCH_CPU_LIBRARY OR NOT C10_LIBRARY)
  message(FATAL_ERROR "libtorch was not found. Set CMAKE_PREFIX_PATH to it, or to Python's torch.")
endif()

add_executable(detect main.cpp)
target_compile_features(detect PRIVATE cxx_std_20)
target_include_directories(detect PRIVATE ${TORCH_INCLUDE_DIR})
target_link_libraries(detect PRIVATE ${TORCH_CPU_LIBRARY} ${C10_LIBRARY})

# The package loads libtorch.so as it starts. It inherits the program's RPATH, but not a RUNPATH.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(detect PRIVATE LINKER:--disable-new-dtags)
endif()
