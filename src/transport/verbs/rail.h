#pragma once

#include <memory>
#include <optional>
#include <string>

#include "transport/task.h"
#include "transport/verbs/chains.h"

namespace towline::verbs {

struct Rail;

/// How far each NIC is from the memory at its end. By default all are as near.
struct Distances {
  NicDistances near{};
  NicDistances far{};

  /// Nothing if one of the rail's NICs has no key.
  std::optional<unsigned> of(const Rail& rail) const;
};

/// The READs of one chunk, or of one word of the source's lease board. It must stay while any is in flight.
struct Batch {
  std::optional<Chains> chains{};
  Distances distances{};
  std::uint64_t word = 0;

  std::size_t in_flight = 0;
  /// A rail was closed under it, so some of its bytes may be missing. It may be what made that rail fail.
  bool is_cut = false;
  bool is_suspect = false;
};

/// A reader's connection from one of its NICs to one of the source's.
struct Rail {
  /// In the order in which it passes through them.
  enum class State : std::uint8_t { kClosed, kCreating, kAsking, kConnecting, kProbing, kUp, kFencing };
  struct Chain {
    /// Null for the probe.
    Batch* batch = nullptr;
    /// Zero while this place in the window is free.
    std::size_t reads = 0;
    std::uint64_t bytes = 0;
    bool has_finished = false;
  };

  std::uint8_t near = 0;
  std::uint8_t far = 0;
  std::string name{};
  /// Among rails that are as close to the memory, the lower is tried first.
  unsigned rank = 0;
  Endpoint* endpoint = nullptr;

  State state = State::kClosed;
  /// New with each pair.
  std::uint64_t id = 0;
  /// In the fabric's index, from the probe on.
  std::size_t place = 0;
  std::shared_ptr<QueuePair> pair{};
  Task<std::shared_ptr<QueuePair>> task{};
  std::array<Chain, QueuePair::kChains> window{};
  std::size_t in_flight = 0;
  Outcome failure{};
  /// Since when it has been seen to owe an answer.
  Time silent_since = kNever;

  /// It has failed before it was up, so no chunk waits for it.
  bool is_doubted = false;
  /// How long it is left alone after a failure; zero once it has carried something again.
  Duration penalty{};
  Time retry_at{};
};

/// All pairs of NICs that might reach each other, by rank: first those on one subnet, then those with the
/// same place in their machines, which are the ones that a fabric built in rails joins.
std::vector<Rail> rails_between(const std::vector<wire::Port>& near, const std::vector<wire::Port>& far);

/// The nearest of `candidates`, which are in the order of their ranks, with no NIC used twice.
std::vector<Rail*> best_of(const std::vector<Rail*>& candidates, const Distances& distances);

}  // namespace towline::verbs
