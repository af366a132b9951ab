cmake_minimum_required(VERSION 3.24)
project(pairkit LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(PAIRKIT_ISAS baseline avx2 avx512 CACHE STRING "Instruction sets to build")
else()
  set(PAIRKIT_ISAS baseline CACHE STRING "Instruction sets to build")
endif()
set(flags_avx2 -mavx2 -mfma)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)

# One module per instruction set, so that the linker can never pick a wide copy of an inline function for a
# narrow machine.
foreach(isa IN LISTS PAIRKIT_ISAS)
  nanobind_add_module(${isa} NOMINSIZE ${sources})
  target_include_directories(${isa} PRIVATE csrc)
  target_compile_definitions(${isa} PRIVATE PAIRKIT_ISA=${isa})
  # Contraction is off: compensated sums and exact symmetry rely on each operation rounding as written.
  target_compile_options(${isa} PRIVATE ${flags_${isa}} -O2 -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
  target_link_libraries(${isa} PRIVATE OpenMP::OpenMP_CXX)
  install(TARGETS ${isa} LIBRARY DESTINATION pairkit/_native)
endforeach()
