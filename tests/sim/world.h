#pragma once

#include "caller.h"

namespace towline::sim {

/// One run: two to four hosts under random calls and faults, then a calm in which all must come to rest.
/// The seed decides everything.
class World {
 public:
  World(std::uint64_t seed, Sightings& sightings, bool traces);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  /// Throws a `Violation`.
  void run();
  const Schedule& schedule() const { return schedule_; }

 private:
  void add_hosts();
  void boot(Host& host);
  /// Null if the host is down or frozen.
  Caller* caller_at(const Host& host);
  void call();
  void probe(Host& reader, Host& source, bool is_slow);
  void strike();
  void restart_later(Host& host);
  void await_rest(std::string_view rule);

  Schedule schedule_;
  Network network_;
  std::deque<Loan> loans_;
  Catalogue catalogue_;
  /// Dead ones stay, as events may still refer to them.
  std::deque<Process> processes_;
  std::deque<Caller> callers_;
};

}  // namespace towline::sim
