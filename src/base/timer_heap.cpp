#include "base/timer_heap.h"

namespace towline {

std::uint64_t TimerHeap::pop(Time now) {
  if (heap_.empty() || next() > now) return 0;
  Timer& due = *heap_.front();
  move(due, kNever);
  return due.owner_;
}

void TimerHeap::move(Timer& timer, Time when) {
  if (when == timer.when_) return;
  if (timer.when_ == kNever) {
    heap_.push_back(&timer);
    timer.place_ = heap_.size() - 1;
  }
  timer.when_ = when;
  if (when != kNever) return sift(timer, timer.place_);
  Timer& last = *heap_.back();
  heap_.pop_back();
  if (&last != &timer) sift(last, timer.place_);
}

// Moves a hole from `place` up or down to where `timer` belongs.
void TimerHeap::sift(Timer& timer, std::size_t place) {
  const auto fill_from = [&](std::size_t other) {
    (heap_[place] = heap_[other])->place_ = place;
    place = other;
  };
  while (place > 0 && timer.when_ < heap_[(place - 1) / 2]->when_) fill_from((place - 1) / 2);
  for (std::size_t child = 2 * place + 1; child < heap_.size(); child = 2 * place + 1) {
    if (child + 1 < heap_.size() && heap_[child + 1]->when_ < heap_[child]->when_) ++child;
    if (timer.when_ <= heap_[child]->when_) break;
    fill_from(child);
  }
  (heap_[place] = &timer)->place_ = place;
}

}  // namespace towline
