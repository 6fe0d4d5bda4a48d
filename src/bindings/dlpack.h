// The structures that DLPack 1.x passes between Python libraries. Their layout is fixed by its specification.
#pragma once

#include <cstdint>

namespace towline::bindings::dlpack {

constexpr std::int32_t kCpu = 1;
constexpr std::int32_t kCuda = 2;
constexpr std::int32_t kCudaPinnedHost = 3;
constexpr std::int32_t kRocmPinnedHost = 11;
constexpr std::uint64_t kReadOnly = 1;
constexpr std::uint64_t kIsCopied = 2;

struct View {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t ndim;
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;  // In elements.
  std::uint64_t byte_offset;
};

/// A consumer renames the capsule to take over the call of `deleter`.
struct Unversioned {
  static constexpr const char* kName = "dltensor";
  static constexpr const char* kUsedName = "used_dltensor";
  View view{};
  void* context = nullptr;
  void (*deleter)(Unversioned*) = nullptr;
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  static constexpr const char* kUsedName = "used_dltensor_versioned";
  std::uint32_t major = 1;
  std::uint32_t minor = 1;
  void* context = nullptr;
  void (*deleter)(Versioned*) = nullptr;
  std::uint64_t flags = 0;
  View view{};
};

/// DLPack counts two 4-bit floats in a byte as two lanes; Towline counts them as one element of 8 bits.
constexpr std::uint8_t kPackedFloat4 = 17;

}  // namespace towline::bindings::dlpack
