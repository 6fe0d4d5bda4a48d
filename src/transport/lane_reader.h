#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "base/threads.h"
#include "transport/lane.h"
#include "transport/transfer.h"
#include "wire/messages.h"

namespace towline {

/// The reader's end of one session's lanes. Each lane has a thread, so a peer that stalls holds up no other.
class LaneReader : public std::enable_shared_from_this<LaneReader> {
 public:
  /// Connects a new lane. On a Unix socket, `files` receives its ring.
  using Open = std::function<Socket(const Signal& stop, std::vector<Fd>& files)>;
  /// Called on a lane's thread when it fails, which leaves transfers incomplete until they are stopped.
  using OnBroken = std::function<void(const Error&)>;

  /// Called by the first `fetch`, to bring about calls of `add_lane` now or later.
  using Want = std::function<void(LaneReader&)>;

  LaneReader(Threads& threads, Want want, OnBroken on_broken)
      : threads_(threads), want_(std::move(want)), on_broken_(std::move(on_broken)) {}

  /// This and `fetch` must not be called at the same time.
  void add_lane(Open open);
  unsigned size() const { return started_; }

  /// Transfers take turns by the chunk.
  void fetch(wire::RequestId request, std::shared_ptr<Transfer> transfer);
  void stop();

 private:
  struct Job {
    wire::RequestId request;
    std::shared_ptr<Transfer> transfer;
    Range chunk{};
  };

  void run(const Open& open);
  /// Adds chunks up to the carrier's window and returns their fetches. Sleeps while there is nothing to do.
  std::string top_up(std::deque<Job>& asked, const Carrier& carrier);

  Threads& threads_;
  Want want_;
  OnBroken on_broken_;
  Signal stop_;
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::list<Job> jobs_;
  unsigned started_ = 0;
  bool stopped_ = false;
};

}  // namespace towline
