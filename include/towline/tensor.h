#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace towline {

/// An element type, as DLPack's type code and width. The default is uint8.
struct DType {
  std::uint8_t code = 1;
  std::uint8_t bits = 8;

  /// Reads a name such as "bfloat16" or "float8_e4m3fn". Throws kInvalidArgument.
  static DType parse(std::string_view name);
  /// Throws kInvalidArgument if the code and width are no type that Towline moves.
  std::string_view name() const;
  std::uint64_t size() const { return bits / 8U; }
  bool operator==(const DType&) const = default;
};

using Shape = std::vector<std::int64_t>;

/// A view of host memory. Copies share that memory.
struct Tensor {
  void* data = nullptr;
  DType dtype{};
  Shape shape{};
  /// In bytes, and of any sign. Empty means dense and row-major.
  std::vector<std::int64_t> strides{};
  /// Keeps `data` alive, and may be released on any thread. If it is null, the caller keeps the memory
  /// alive until the operation ends. A pool slot returns when its last owner is gone.
  std::shared_ptr<void> owner{};
  /// Tells the tensors of one item apart.
  std::string name{};

  /// The size of the elements. Throws kInvalidArgument if the shape is negative or overflows.
  std::uint64_t nbytes() const;
};

/// What one key stands for: any number of tensors, and bytes that Towline does not interpret.
struct Item {
  std::vector<Tensor> tensors{};
  std::string metadata{};
};

}  // namespace towline
