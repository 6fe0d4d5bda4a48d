#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/poller.h"
#include "towline/watch.h"

namespace towline {

/// Where the runtime leaves a watch's events for its caller.
class EventQueue {
 public:
  /// The caller's handle. `stop` runs when it is closed, or its last copy is gone.
  static Watch handle(const std::shared_ptr<EventQueue>& queue, std::function<void()> stop);

  void add(Event event);
  /// No more events will come.
  void end();

  std::vector<Event> poll(Time deadline, const Interrupt& interrupt);
  int fileno() const;
  void stop() const;

 private:
  void check_process() const;

  const unsigned generation_ = fork_generation();
  std::function<void()> stop_;
  Signal readable_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Event> events_;
  bool ended_ = false;
};

}  // namespace towline
