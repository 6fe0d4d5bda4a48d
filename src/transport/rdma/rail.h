#pragma once

#include <deque>
#include <future>
#include <memory>
#include <string>

#include "base/clock.h"
#include "transport/rdma/nic.h"

namespace towline::rdma {

/// A reader's connection from one of its NICs to one of the source's.
struct Rail {
  enum class State : std::uint8_t { kApart, kConnecting, kProbing, kUp };

  std::uint8_t near = 0;
  std::uint8_t far = 0;
  std::string name{};
  /// Among rails that are as close to the memory, the lower is tried first.
  unsigned rank = 0;

  State state = State::kApart;
  std::shared_ptr<QueuePair> pair{};
  std::future<Outcome> connected{};
  /// The part of the read that each unfinished chain carries.
  std::deque<Range> chains{};
  /// Since when it has owed an answer; `kNever` until that has been noticed.
  Time silent_since = kNever;
  bool has_carried = false;
  /// Its lane tries it and waits for it, though it has failed.
  bool is_forgiven = false;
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
