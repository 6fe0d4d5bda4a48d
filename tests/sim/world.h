#pragma once

#include "caller.h"
#include "raw_caller.h"
#include "stream_caller.h"

namespace towline::sim {

/// One run: two to four hosts under random calls and faults, then a calm in which all must come to rest.
/// The seed decides everything.
class World {
 public:
  World(std::uint64_t seed, Sightings& sightings, bool traces);

  /// Throws if a rule is broken.
  void run();
  const Schedule& schedule() const { return schedule_; }

 private:
  /// All that runs in one process.
  struct Program {
    Program(std::shared_ptr<Process> its_process, Catalogue& catalogue, RawCatalogue& raw_catalogue)
        : process(std::move(its_process)),
          ledger(*process),
          caller(ledger, catalogue),
          raw_caller(ledger, catalogue, raw_catalogue),
          stream_caller(ledger, catalogue) {}

    std::shared_ptr<Process> process;
    Ledger ledger;
    Caller caller;
    RawCaller raw_caller;
    StreamCaller stream_caller;
  };

  void add_hosts();
  void boot(Host& host);
  /// Null if the host is down or frozen.
  Program* program_at(const Host& host);
  void call();
  void stream(Program& writer);
  void strike();
  void restart_later(Host& host);
  void await_rest(std::string_view rule);
  void take_down();

  Schedule schedule_;
  Network network_;
  Catalogue catalogue_;
  RawCatalogue raw_catalogue_;
  /// Dead ones stay, as events may still refer to them.
  std::deque<Program> programs_;
};

}  // namespace towline::sim
