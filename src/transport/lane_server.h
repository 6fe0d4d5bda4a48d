#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "base/threads.h"
#include "transport/backend.h"
#include "transport/lane.h"
#include "wire/messages.h"

namespace towline {

/// The source's end of one session's lanes, each with a thread. They reach only what was lent to that
/// session.
class LaneServer : public std::enable_shared_from_this<LaneServer> {
 public:
  /// With `isolate`, the reader gets only copies.
  explicit LaneServer(bool isolate) : isolate_(isolate) {}

  /// Throws kRefused if the session has all its lanes, and `spare` more.
  void check_room(unsigned spare = 0) const;
  /// On a new thread, serves the socket that `open` gives until the server stops, or it breaks and
  /// `on_broken` is called.
  void serve(Threads& threads, std::function<BlockingStream(const Signal& stop)> open, LaneSource source,
             std::function<void(const Error&)> on_broken);
  void stop() { stop_.raise(); }

  void lend(wire::RequestId request, std::shared_ptr<LeasedMemory> memory);
  void recall(wire::RequestId request);

 private:
  struct Loan {
    explicit Loan(std::shared_ptr<LeasedMemory> lent)
        : memory(std::move(lent)), guarded{memory->layout, memory->gate, memory->on_failure} {}

    std::shared_ptr<LeasedMemory> memory;
    Guarded guarded;
  };

  void run(const BlockingStream& socket, const LaneSource& source);
  std::shared_ptr<const Guarded> find(wire::RequestId request, Range chunk);

  const bool isolate_;
  Signal stop_;
  std::atomic<unsigned> lanes_ = 0;
  std::mutex mutex_;
  std::map<wire::RequestId, std::shared_ptr<Loan>> loans_;
};

}  // namespace towline
