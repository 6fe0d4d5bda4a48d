#pragma once

#include <deque>
#include <memory>
#include <string>

#include "base/clock.h"
#include "transport/rdma/nic.h"

namespace towline::rdma {

/// A reader's connection from one of its NICs to one of the source's.
struct Rail {
  enum class State : std::uint8_t { kApart, kProbing, kUp };

  std::uint8_t near = 0;
  std::uint8_t far = 0;
  std::string name{};
  /// Among rails that are as close to the memory, the lower is tried first.
  unsigned rank = 0;

  State state = State::kApart;
  std::unique_ptr<QueuePair> pair{};
  /// The part of the read that each unfinished chain carries.
  std::deque<Range> chains{};
  /// How long it is left alone after its latest failure; zero once it has carried something again.
  Duration penalty{};
  Time retry_at{};
  /// Whether its pair has carried anything, and whether the one before it had when it failed.
  bool has_carried = false;
  bool had_carried = false;
  bool is_forgiven = false;

  /// True if a transfer should wait for it.
  bool is_trusted() const { return penalty == Duration::zero() || is_forgiven; }
};

/// How far each NIC is from the memory at its end. Empty means that all are as near.
struct Distances {
  std::span<const std::uint8_t> near;
  std::span<const std::uint8_t> far;

  /// Nothing if one of the rail's NICs has no key.
  std::optional<unsigned> of(const Rail& rail) const;
};

/// All pairs of NICs that might reach each other, by rank: first those on one subnet, then those with the
/// same place in their machines, which are the ones that a fabric built in rails joins.
std::vector<Rail> rails_between(const std::vector<wire::Port>& near, const std::vector<wire::Port>& far);

/// The nearest of `candidates`, which are in the order of their ranks, with no NIC used twice.
std::vector<Rail*> best_of(const std::vector<Rail*>& candidates, Distances distances);

}  // namespace towline::rdma
