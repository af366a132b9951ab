// The part of DLPack's binary interface, version 1, by which torch describes a tensor without a call into Python.
#pragma once

#include <cstdint>

namespace pairkit::dlpack {

inline constexpr uint32_t kMajorVersion = 1;

enum Device : int32_t { kCpu = 1, kPinnedCpu = 3 };
enum Code : uint8_t { kInteger = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4, kBool = 6 };

struct Tensor {
  char* data;
  Device device;
  int32_t device_index, dims;
  Code code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major_version, minor_version;
  const Exchange* earlier;
  void* unused[3];
  // Takes a Python object. If it does not return 0, it has set a Python error.
  int (*describe)(void*, Tensor*);
};

}  // namespace pairkit::dlpack
