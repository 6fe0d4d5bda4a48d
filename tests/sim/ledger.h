#pragma once

#include "memory.h"
#include "process.h"

namespace towline::sim {

/// What a caller learns from its `Op`.
struct Status {
  Outcome error;
  Item item;
  /// Empty if the call itself threw.
  std::optional<Op> op;
};

/// What a caller expects of one call.
struct Expectation {
  std::string_view verb;
  /// From now to the latest that its status may come.
  Duration allowed = 0s;
  std::function<void(const Status&)> on_status{};
  /// The caller's source or destination, which it overwrites as soon as it may.
  Buffer* buffer = nullptr;
  /// No cancel and no fault of a device is aimed at it.
  bool is_spared = false;
};

/// The calls of one process that have no status yet. Each must get one, once, in time and with a cause.
class Ledger {
 public:
  explicit Ledger(Process& process);

  Process& process() const { return process_; }
  bool is_empty() const { return entries_.empty(); }
  void clear() { entries_.clear(); }

  /// Returns zero if the call has thrown. Now and then its buffer waits for a stream.
  OpId start(Expectation expectation, Call call);
  /// For a call that has been started in another way.
  OpId follow(Expectation expectation, const Op& op);
  /// Null once it has ended.
  const Op* find(OpId id) const;
  void cancel_any();
  Duration any_timeout();
  std::string any_address();

 private:
  struct Entry {
    Expectation expectation;
    Op op;
    Time due;
    bool is_staging = false;
    bool is_cancelled = false;
    /// What last gave it more time.
    std::uint64_t milestone = 0;
  };

  void queue_stream_work(Expectation& expectation, const Call& call);
  void observe(OpId id, Entry& entry);
  void allow(Entry& entry, Duration span) const;
  void expect_end(OpId id);
  void on_done(OpId id);

  Process& process_;
  Schedule& schedule_;
  std::map<OpId, Entry> entries_;
  OpId latest_ = 0;
};

}  // namespace towline::sim
