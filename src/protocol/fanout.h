#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "protocol/peers.h"

namespace towline::protocol {

/// Turns the addresses that a caller gave into sessions with all their ranks. A node that lists no ranks
/// stands for itself, and a node that is reached under two names counts once.
class Fanout {
 public:
  struct Rank {
    std::string address;
    SessionId session = 0;
    std::uint64_t incarnation = 0;
  };

  Fanout(OpId op, const std::vector<std::string>& addresses, Peers& peers);

  /// The ranks that have been reached since the last call.
  std::vector<Rank> advance();

  /// The addresses that have yet to answer.
  std::vector<std::string> missing() const;
  /// Stops dialling one address, or all.
  void drop(const std::string& address);
  void release();

 private:
  struct Target {
    Rank rank;
    /// It was given by the caller, and has not yet named its ranks.
    bool is_seed = false;
    bool is_rank = false;
  };
  Target& target(const std::string& address);

  OpId op_;
  Peers& peers_;
  std::vector<Target> targets_;
};

}  // namespace towline::protocol
