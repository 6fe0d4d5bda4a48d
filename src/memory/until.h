#pragma once

#include "memory/gate.h"

namespace towline {

/// How long a copy may go on: to a deadline, or for as long as a gate is open and has its permit.
class Until {
 public:
  Until(Time deadline = kNever) : deadline_(deadline) {}
  Until(const Gate& gate) : gate_(&gate) {}

  Time deadline() const { return gate_ != nullptr ? gate_->deadline() : deadline_; }
  bool is_over() const { return Clock::now() >= deadline() || (gate_ != nullptr && gate_->is_closed()); }
  /// Throws kTimeout or kCancelled if it is over.
  void check() const {
    if (Clock::now() >= deadline()) throw permit_lapsed();
    if (gate_ != nullptr && gate_->is_closed()) fail(Code::kCancelled, "the copy was stopped");
  }

 private:
  Time deadline_ = kNever;
  const Gate* gate_ = nullptr;
};

}  // namespace towline
