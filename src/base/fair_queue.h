#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

namespace towline {

/// Work that is done in pieces, whose turns go to the oldest and to the smallest by halves. Equal work so
/// finishes in order, small work passes, and neither can starve the other. Not thread-safe.
template <class Work>
class FairQueue {
 public:
  struct Entry {
    /// Older work has a lower number.
    std::uint64_t number;
    std::uint64_t size;
    Work work;
  };

  bool empty() const { return by_age_.empty(); }
  bool contains(std::uint64_t number) const { return by_age_.contains(number); }
  Entry& oldest() { return by_age_.begin()->second; }

  /// Ignores a number that is there.
  void add(Entry entry) {
    std::set<Key> key{{entry.size, entry.number}};
    by_age_.try_emplace(entry.number, std::move(entry));
    by_size_.merge(key);
  }

  Entry remove(const Entry& entry) {
    by_size_.erase({entry.size, entry.number});
    return std::move(by_age_.extract(std::uint64_t{entry.number}).mapped());
  }

  /// Whose turn it is, among those that `fit`. Null if none does.
  template <class Fits>
  Entry* next(const Fits& fits) {
    is_turn_of_oldest_ = !is_turn_of_oldest_;
    if (is_turn_of_oldest_) {
      for (auto& [number, entry] : by_age_) {
        if (fits(entry.work)) return &entry;
      }
      return nullptr;
    }
    for (const auto& [size, number] : by_size_) {
      if (Entry& entry = by_age_.at(number); fits(entry.work)) return &entry;
    }
    return nullptr;
  }
  Entry* next() {
    return next([](const Work& /*any*/) { return true; });
  }

 private:
  using Key = std::pair<std::uint64_t, std::uint64_t>;

  std::map<std::uint64_t, Entry> by_age_;
  std::set<Key> by_size_;
  bool is_turn_of_oldest_ = false;
};

}  // namespace towline
