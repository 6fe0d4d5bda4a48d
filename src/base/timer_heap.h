#pragma once

#include <cstdint>
#include <vector>

#include "base/clock.h"

namespace towline {

/// The deadline of one record. It must be cleared before the record goes.
class Timer {
 public:
  /// kNever unless it is set.
  Time when() const { return when_; }

 private:
  friend class TimerHeap;
  Time when_ = kNever;
  std::uint64_t owner_ = 0;
  std::size_t place_ = 0;
};

/// Orders the deadlines of records that have an `id` and a `timer`, in logarithmic time. Reads no clock.
class TimerHeap {
 public:
  template <class Record>
  void set(Record& record, Time when) {
    record.timer.owner_ = record.id;
    move(record.timer, when);
  }
  template <class Record>
  void clear(Record& record) {
    move(record.timer, kNever);
  }

  Time next() const { return heap_.empty() ? kNever : heap_.front()->when_; }
  /// Clears the earliest timer that is due, and returns the id of its record. Zero if none is due.
  std::uint64_t pop(Time now);

 private:
  void move(Timer& timer, Time when);
  void sift(Timer& timer, std::size_t place);

  std::vector<Timer*> heap_;
};

}  // namespace towline
