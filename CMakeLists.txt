cmake_minimum_required(VERSION 3.18...3.31)
project(detkit_kernels LANGUAGES CXX)

option(DETKIT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

find_package(Threads REQUIRED)
set(dir detkit/ops/cpu)

# Each library lists its sources as name=digest, so that library.py can tell when it is out of date.
string(REGEX REPLACE "([][*?])" "[\\1]" root "${CMAKE_CURRENT_SOURCE_DIR}")  # no pattern, to GLOB
file(GLOB names RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/${dir}" "${root}/${dir}/*")
list(FILTER names INCLUDE REGEX "^[a-z0-9_]+[.](cpp|h)$")
set(stamp "")
foreach(name IN LISTS names)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${dir}/${name})
  file(SHA256 "${CMAKE_CURRENT_SOURCE_DIR}/${dir}/${name}" digest)
  string(APPEND stamp "${name}=${digest},")
endforeach()
set_source_files_properties(${dir}/stamp.cpp PROPERTIES COMPILE_DEFINITIONS DETKIT_SOURCES="${stamp}")

if(NOT MSVC)
  # A fused multiply-add rounds once where other back ends round twice, and IoU must agree exactly.
  set_source_files_properties(${dir}/nms.cpp ${dir}/match.cpp
                              PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
endif()

# One library for each vector width. Python loads the widest that the processor runs, so no
# instruction of a wider one can leak into a narrower one through a shared inline function.
function(add_kernels name)
  add_library(${name} MODULE ${dir}/roi_align.cpp ${dir}/nms.cpp ${dir}/match.cpp ${dir}/stamp.cpp)
  set_target_properties(${name} PROPERTIES PREFIX "kernels-" CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  if(NOT MSVC)
    # They need the vector types of GCC and Clang.
    target_sources(${name} PRIVATE ${dir}/conv3x3.cpp ${dir}/matmul.cpp)
    target_compile_options(${name} PRIVATE -O3 -fno-trapping-math -Wall -Wextra)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 8)
    # That pass turns RoIAlign's vector loop over channels into a scalar one.
    target_compile_options(${name} PRIVATE -fno-loop-unroll-and-jam)
  endif()
  if(DETKIT_SANITIZE)
    set(checks -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(${name} PRIVATE ${checks} -g -O1)
    target_link_options(${name} PRIVATE ${checks})
  endif()
  install(TARGETS ${name} DESTINATION ${dir})
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  if(MSVC)
    add_kernels(avx2 /arch:AVX2)
    add_kernels(avx512 /arch:AVX512)
  else()
    add_kernels(avx2 -mavx2 -mfma)
    add_kernels(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mprefer-vector-width=512)
  endif()
endif()
