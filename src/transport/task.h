#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <variant>

#include "base/thread_pool.h"
#include "transport/endpoint.h"

namespace towline {

/// Work that can block, and that an endpoint has a pool do while it goes on. The endpoint is woken at its
/// end. The work is skipped if the task is gone before it starts.
template <class Result = std::monostate>
class Task {
 public:
  Task() = default;
  /// Where no thread can be had, the work is done here.
  Task(ThreadPool& pool, std::uint64_t owner, Endpoint& waiter, std::function<Result()> work)
      : state_(std::make_shared<State>()) {
    state_->work = std::move(work);
    const auto run = [weak_state = std::weak_ptr(state_), weak_waiter = waiter.weak_from_this()] {
      if (const auto state = weak_state.lock()) {
        state->problem = attempt([&] { state->result = std::exchange(state->work, nullptr)(); });
        state->is_done = true;
      }
      if (const auto endpoint = weak_waiter.lock()) endpoint->wake();
    };
    if (attempt([&] { pool.run(owner, run); })) run();
  }

  bool is_running() const { return state_ && !state_->is_done; }
  bool is_done() const { return state_ && state_->is_done; }
  /// Empties a task that is not running, and throws what its work did.
  Result take() {
    const auto state = std::exchange(state_, nullptr);
    if (state && state->problem) throw Error(*state->problem);
    return state ? std::move(state->result) : Result();
  }

 private:
  struct State {
    std::function<Result()> work;
    Result result{};
    Outcome problem;
    std::atomic<bool> is_done = false;
  };

  std::shared_ptr<State> state_;
};

/// Has another thread destroy what holds queue pairs or registrations, and leaves it empty.
template <class Holder>
void dispose(Holder& holder) {
  attempt([&] { release_in_background(std::make_shared<Holder>(std::move(holder))); });
  holder = Holder();
}

}  // namespace towline
