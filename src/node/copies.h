// The actions of the protocol that set threads to work on memory, and that stop them again.
#pragma once

#include "memory/checksum.h"
#include "node/executor.h"

namespace towline {

/// Starts and stops the copies and sums of one node, and reports their ends to its state machines. It keeps
/// nothing, as all that it needs is in the records. Its calls need a turn.
class Copies {
 public:
  Copies(Executor& executor, protocol::State& state, Backend& backend)
      : executor_(executor), state_(state), backend_(backend) {}

  void open(protocol::Lease& lease) const;
  void grow(const protocol::Lease& lease) const;
  void close(protocol::Lease& lease) const;

  void start(protocol::Operation& op) const;
  void resume(const protocol::Operation& op) const;
  void sum(protocol::Operation& op) const;
  void stop(protocol::Operation& op) const;

 private:
  /// A callback for any thread, which runs `event(copies, arguments...)` in a turn.
  template <class Event>
  auto in_a_turn(Event event) const;
  template <class Then>
  std::shared_ptr<const CopyJob> sum_job(const Layout& layout, const Then& then) const;
  void inspect(const protocol::Lease& lease) const;
  void sum_or_grant(protocol::Lease& lease, const ExportMap& shareable) const;
  void grant(protocol::Lease& lease, ExportMap shareable) const;
  void fail_lease(Id lease, const Error& why) const;
  void make_transfer(protocol::Operation& op, std::shared_ptr<Checksum> sum = nullptr) const;
  void on_transfer_ended(protocol::Operation& op, const Outcome& outcome) const;

  Executor& executor_;
  protocol::State& state_;
  Backend& backend_;
};

}  // namespace towline
