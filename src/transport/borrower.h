#pragma once

#include <functional>
#include <memory>

#include "base/threads.h"
#include "transport/link.h"

namespace towline {

/// The reader's end of one session: it starts transfers on the link, and owns the lanes that fetch for it.
/// Each lane has a thread, so a peer that stalls holds up no other. Not thread-safe.
class Borrower {
 public:
  /// Connects a new lane. `files` receives those of its source.
  using Open = std::function<BlockingStream(const Signal& stop, std::vector<Fd>& files)>;
  /// Called on a lane's thread when it fails, which leaves transfers incomplete until they are stopped.
  using OnBroken = std::function<void(const Error&)>;
  /// Called when lanes are first needed, to bring about calls of `add_lane` now or later.
  using Want = std::function<void()>;

  /// `link` must outlive it.
  Borrower(Link& link, Threads& threads, bool isolate, Want want, OnBroken on_broken)
      : link_(link),
        threads_(threads),
        isolate_(isolate),
        want_(std::move(want)),
        on_broken_(std::move(on_broken)) {}
  Borrower(const Borrower&) = delete;
  Borrower& operator=(const Borrower&) = delete;
  ~Borrower();

  /// For a grant that is not inline. A job in the result is for the caller to submit.
  Way start(const wire::Grant& grant, std::shared_ptr<Transfer> transfer);

  /// A lane that fails before it can carry anything has harmed no transfer, and calls `on_unopened` instead,
  /// if that is set.
  void add_lane(Open open, OnBroken on_unopened = nullptr);
  unsigned lanes() const { return lanes_; }

 private:
  struct Shared {
    Signal stop;
    Errands errands;
  };

  Link& link_;
  Threads& threads_;
  bool isolate_;
  Want want_;
  OnBroken on_broken_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  unsigned lanes_ = 0;
};

}  // namespace towline
