#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace towline::protocol {

/// Values in the order of their turns, each with a size. It finds the first that is small enough in
/// logarithmic time.
template <class Value>
class FitQueue {
 public:
  /// Turns must rise.
  void push(std::uint64_t turn, Value* value, std::uint64_t size) {
    if (places_.size() == width()) compact();
    places_.push_back({turn, value});
    set(places_.size() - 1, size);
  }
  void resize(std::uint64_t turn, std::uint64_t size) { set(place_of(turn), size); }
  void erase(std::uint64_t turn) { resize(turn, kGone); }

  /// The first of at most `size` whose turn is `from` or later, or null.
  Value* first(std::uint64_t size, std::uint64_t from) const {
    if (places_.empty() || least_[1] > size || from > places_.back().turn) return nullptr;
    std::size_t node = from == 0 ? 1 : width() + place_of(from);
    while (least_[node] > size) {
      node >>= std::countr_one(node);
      if (node++ == 0) return nullptr;
    }
    while (node < width()) node = 2 * node + (least_[2 * node] > size ? 1 : 0);
    return places_[node - width()].value;
  }

 private:
  struct Place {
    std::uint64_t turn;
    Value* value;
  };
  static constexpr std::uint64_t kGone = ~std::uint64_t{0};

  std::size_t width() const { return least_.size() / 2; }
  std::size_t place_of(std::uint64_t turn) const {
    return std::ranges::lower_bound(places_, turn, {}, &Place::turn) - places_.begin();
  }

  void set(std::size_t place, std::uint64_t size) {
    std::size_t node = width() + place;
    for (least_[node] = size; (node /= 2) > 0;)
      least_[node] = std::min(least_[2 * node], least_[2 * node + 1]);
  }

  // Leaves as many places free as are taken, so that the work is spread over as many pushes.
  void compact() {
    std::size_t kept = 0;
    for (std::size_t place = 0; place < places_.size(); ++place) kept += least_[width() + place] != kGone;
    if (kept == 0 && width() == kNarrowest) return places_.clear();
    FitQueue fresh;
    fresh.least_.assign(2 * std::bit_ceil(std::max(2 * kept, kNarrowest)), kGone);
    for (std::size_t place = 0; place < places_.size(); ++place) {
      const std::uint64_t size = least_[width() + place];
      if (size == kGone) continue;
      fresh.places_.push_back(places_[place]);
      fresh.set(fresh.places_.size() - 1, size);
    }
    *this = std::move(fresh);
  }

  static constexpr std::size_t kNarrowest = 4;
  std::vector<Place> places_;
  /// A binary tree with its root at 1 and a leaf for each place. A node has the least size below it.
  std::vector<std::uint64_t> least_;
};

}  // namespace towline::protocol
