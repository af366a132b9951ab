cmake_minimum_required(VERSION 3.24)
project(pairkit LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# The hot loops are vectorised and unrolled in the source, so -O3 would only add build time.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "pairkit's kernels use GNU vector extensions: build with GCC or clang++, not MSVC or clang-cl.")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(PAIRKIT_ISAS baseline avx2 avx512 CACHE STRING "Instruction sets to build")
else()
  set(PAIRKIT_ISAS baseline CACHE STRING "Instruction sets to build")
endif()
set(flags_avx2 -mavx2 -mfma)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq)

# Each module compiles as three units of similar size: one file at a time, most of the work is repeated.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB core_users CONFIGURE_DEPENDS csrc/pairs/measures/*.cpp csrc/pairs/reductions/matmul.cpp)
file(GLOB searches CONFIGURE_DEPENDS csrc/pairs/search/*.cpp csrc/pairs/reductions/searches.cpp
     csrc/pairs/reductions/farthest.cpp)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP drivers)
set_source_files_properties(${core_users} PROPERTIES UNITY_GROUP cores)
set_source_files_properties(${searches} PROPERTIES UNITY_GROUP searches)

# One module per instruction set, so that the linker can never pick a wide copy of an inline function for a
# narrow machine.
foreach(isa IN LISTS PAIRKIT_ISAS)
  nanobind_add_module(${isa} STABLE_ABI NOMINSIZE ${sources})
  set_target_properties(${isa} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_include_directories(${isa} PRIVATE csrc)
  target_compile_definitions(${isa} PRIVATE PAIRKIT_ISA=${isa})
  # Contraction is off: compensated sums and exact symmetry rely on each operation rounding as written.
  target_compile_options(${isa} PRIVATE ${flags_${isa}} -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
  # Otherwise a change in one file moves the speed of a loop in another by several percent.
  target_compile_options(${isa} PRIVATE -falign-loops=32)
  # GCC takes the files of a unit for headers.
  target_compile_options(${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  # Stages meet once per tile, so guessing at their virtual calls would only add build time.
  target_compile_options(${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-devirtualize-speculatively>)
  # This only honours `#pragma omp simd`, and links no runtime: threads come from torch.
  target_compile_options(${isa} PRIVATE -fopenmp-simd)
  install(TARGETS ${isa} LIBRARY DESTINATION pairkit/_native)
endforeach()
# Most of the time for nanobind's own files goes to their headers, too.
foreach(library nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    set_target_properties(${library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endforeach()
