#pragma once

#include <list>
#include <string>
#include <vector>

#include "protocol/state.h"

namespace towline::protocol {

/// Turns the addresses that a caller gave into sessions with all their ranks. A node that lists no ranks
/// stands for itself, and a node that is reached under two names counts once.
class Fanout {
 public:
  struct Rank {
    std::string address;
    SessionId session = 0;
    std::uint64_t incarnation = 0;
    std::uint64_t host = 0;
  };

  void start(State& state, OpId op, const std::vector<std::string>& addresses);
  /// The ranks that have been reached since the last call.
  std::vector<Rank> advance(State& state);
  /// The peers that have yet to answer.
  std::vector<const Peer*> missing() const;
  /// Stops dialling one address, or all.
  void drop(const std::string& address);
  void release() { targets_.clear(); }

 private:
  struct Target {
    PeerUse use;
    /// It was given by the caller, and has not yet named its ranks.
    bool is_seed = false;
    bool is_rank = false;
    bool is_reached = false;
  };

  Target& target(State& state, const std::string& address);

  OpId op_ = 0;
  std::list<Target> targets_;
  std::set<std::uint64_t> incarnations_;
};

}  // namespace towline::protocol
