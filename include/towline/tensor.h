#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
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

/// Where a CUDA ordinal is expected: no GPU.
constexpr int kHost = -1;

/// A CUDA stream.
struct Stream {
  /// The handles of the default streams. Zero is the first of them too.
  static constexpr std::uintptr_t kLegacy = 1;
  static constexpr std::uintptr_t kPerThread = 2;

  /// A `cudaStream_t`.
  std::uintptr_t handle = 0;
  /// Whose default stream is meant. If it is left out, the calling thread's current GPU.
  int device = kHost;

  bool operator==(const Stream&) const = default;
};

/// A view of host or CUDA memory. Copies share that memory.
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
  /// If set, only these indices along `page_dim` move, in this order. Let all layers share one list: it then
  /// travels once. A negative `page_dim` counts from the end.
  std::shared_ptr<const std::vector<std::int64_t>> pages{};
  std::int64_t page_dim = 0;
  /// Set on resident content, which later deliveries share. Such a tensor is refused as a destination.
  bool read_only = false;
  /// The CUDA ordinal of the GPU that has `data`, or `kHost`.
  int device = kHost;
  /// A call leaves the tensor alone until the work that is then queued on this stream has finished. The
  /// stream's device is the tensor's unless it is given. So host memory waits only for a stream that names
  /// its GPU.
  std::optional<Stream> stream = Stream{};

  /// The shape that moves: `shape`, with the number of pages at `page_dim`.
  Shape paged_shape() const;
  /// The size of the elements that move. Throws kInvalidArgument if the shape is negative or overflows.
  std::uint64_t nbytes() const;
  /// For a tensor in a pool: `user` has or will have work on it. Calls that are given the tensor wait for
  /// that work, and so does the return of its slot. The stream must exist until then. Others ignore it.
  void record_stream(Stream user) const;
};

/// One entry of a NumPy-style index.
struct Index {
  /// The numbers travel on the wire, so new ones go at the end.
  enum class Kind : std::uint8_t { kSlice, kAt, kList, kEllipsis };
  /// A bound of a slice that is left out.
  static constexpr std::int64_t kOpen = std::numeric_limits<std::int64_t>::min();

  static Index slice(std::int64_t start = kOpen, std::int64_t stop = kOpen, std::int64_t step = 1) {
    return {Kind::kSlice, start, stop, step};
  }
  /// Drops the dimension.
  static Index at(std::int64_t position) { return {Kind::kAt, position}; }
  static Index of(std::vector<std::int64_t> positions) {
    return {.kind = Kind::kList, .list = std::move(positions)};
  }
  static Index ellipsis() { return {Kind::kEllipsis}; }

  Kind kind = Kind::kSlice;
  std::int64_t start = kOpen;
  std::int64_t stop = kOpen;
  std::int64_t step = 1;
  std::vector<std::int64_t> list{};

  bool operator==(const Index&) const = default;
};

/// Applies to each tensor of an item, as NumPy would apply it. It has at most one list.
using Selection = std::vector<Index>;

/// The tensor that has this name, or all whose names go on from it with a "/".
struct Part {
  std::string path;
  /// If it is empty, that of the call applies.
  Selection select{};

  bool operator==(const Part&) const = default;
};

/// What one key stands for: any number of tensors, and bytes that Towline does not interpret.
struct Item {
  std::vector<Tensor> tensors{};
  std::string metadata{};
};

}  // namespace towline
