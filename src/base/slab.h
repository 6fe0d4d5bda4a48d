#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/error.h"

namespace towline {

/// Names a record. It is never zero, and finds nothing once its record has gone.
using Id = std::uint64_t;

/// From its low end an id has the record's place, the number of its slab, and how often the place was used.
constexpr unsigned kPlaceBits = 24;
constexpr unsigned kSlabBits = 3;

/// Owns records that have an `id`, and finds each by it in constant time. Records do not move.
template <class Record>
class Slab {
 public:
  /// Slabs of different numbers, from 1, never give the same id.
  explicit Slab(unsigned number) : first_(Id{number} << kPlaceBits) {}

  Record& add(std::unique_ptr<Record>&& record) {
    if (free_ == places_.size()) {
      if (free_ == kPlaces)
        fail(Code::kUnavailable, Reason::kLimit, "the node has too many requests under way");
      places_.push_back({nullptr, first_ + free_, free_ + 1});
    }
    Place& place = places_[free_];
    free_ = place.next_free;
    record->id = place.id;
    place.record = std::move(record);
    ++size_;
    return *place.record;
  }

  std::unique_ptr<Record> take(Id id) {
    Place& place = places_[id % kPlaces];
    place.id += Id{kPlaces} << kSlabBits;
    place.next_free = std::exchange(free_, id % kPlaces);
    --size_;
    return std::move(place.record);
  }

  /// Any number may be given, also a peer's.
  Record* find(Id id) const {
    const std::size_t at = id % kPlaces;
    return at < places_.size() && places_[at].id == id ? places_[at].record.get() : nullptr;
  }

  template <class Fits>
  std::vector<Id> ids(const Fits& fits) const {
    std::vector<Id> found;
    for (const Place& place : places_) {
      if (place.record && fits(*place.record)) found.push_back(place.id);
    }
    return found;
  }

  std::size_t size() const { return size_; }

 private:
  static constexpr std::size_t kPlaces = std::size_t{1} << kPlaceBits;

  struct Place {
    std::unique_ptr<Record> record;
    Id id;
    std::size_t next_free;
  };

  Id first_;
  std::vector<Place> places_;
  std::size_t free_ = 0;
  std::size_t size_ = 0;
};

}  // namespace towline
