// The callers' memory is real. Each unit of it bears a stamp, which tells its version and its place.
#pragma once

#include <cstring>

#include "memory/allocator.h"
#include "schedule.h"

namespace towline::sim {

/// The unit of items, and that of transfers by address.
constexpr std::uint64_t kPage = Allocator::kAlignment;
constexpr std::uint64_t kWord = sizeof(std::uint64_t);
constexpr std::uint64_t kMostPages = 4;

/// The versions that are no item's: of a new destination, of memory whose owner has been told that it is
/// free, of memory that its owner has yet to write, and of a tensor that its taker has changed.
enum Filler : std::uint8_t { kBlank, kFree, kUnwritten, kChanged, kFillers };

constexpr std::uint64_t stamp_of(std::uint64_t version, std::uint64_t index) { return version << 8U | index; }
constexpr std::uint64_t version_in(std::uint64_t stamp) { return stamp >> 8U; }

/// A unit starts with its stamp, and repeats one byte that follows from it.
struct Span {
  char* data = nullptr;
  std::uint64_t count = 0;
  std::uint64_t unit = kPage;

  /// That of an item which has been received.
  static Span of(const Item& item) {
    const Tensor& tensor = item.tensors.at(0);
    return {static_cast<char*>(tensor.data), tensor.nbytes() / kPage};
  }

  std::uint64_t address(std::uint64_t index = 0) const {
    return reinterpret_cast<std::uint64_t>(data + index * unit);
  }
  Range range() const { return {address(), count * unit}; }
  Tensor tensor() const { return {.data = data, .shape = {static_cast<std::int64_t>(count * unit)}}; }
  std::string bytes() const { return {data, count * unit}; }

  std::uint64_t operator[](std::uint64_t index) const {
    std::uint64_t stamp = 0;
    std::memcpy(&stamp, data + index * unit, kWord);
    return stamp;
  }

  void write(std::uint64_t version, std::uint64_t index) const {
    const std::uint64_t stamp = stamp_of(version, index);
    std::memcpy(data + index * unit, &stamp, kWord);
    std::memset(data + index * unit + kWord, padding_of(stamp), unit - kWord);
  }

  void fill(std::uint64_t version) const {
    for (std::uint64_t index = 0; index < count; ++index) write(version, index);
  }

  bool holds(std::uint64_t version) const {
    for (std::uint64_t index = 0; index < count; ++index) {
      const std::uint64_t stamp = stamp_of(version, index);
      const char* rest = data + index * unit + kWord;
      if ((*this)[index] != stamp) return false;
      if (unit > kWord && (*rest != padding_of(stamp) || std::memcmp(rest, rest + 1, unit - kWord - 1) != 0))
        return false;
    }
    return true;
  }

  static char padding_of(std::uint64_t stamp) { return static_cast<char>(stamp % 127); }
};

/// Memory of a caller's own. One word more follows it, so that no two are adjacent.
class Buffer : public Span {
 public:
  Buffer(std::uint64_t version, std::uint64_t units, std::uint64_t unit_bytes)
      : Span{nullptr, units, unit_bytes}, storage_(units * unit_bytes + kWord) {
    data = storage_.data();
    fill(version);
  }

  /// Its owner has been told that it may overwrite it, and does.
  void free() {
    if (!std::exchange(is_free_, true)) fill(kFree);
  }
  bool is_free() const { return is_free_; }

 private:
  std::vector<char> storage_;
  bool is_free_ = false;
};

}  // namespace towline::sim
