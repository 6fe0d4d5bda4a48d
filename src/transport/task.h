#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <type_traits>
#include <variant>

#include "base/thread_pool.h"
#include "transport/endpoint.h"

namespace towline {

/// Work that can block, and that an endpoint has a pool do while it goes on. The endpoint is woken at its
/// end. The work is skipped if the task is gone before it starts.
template <class Result = void>
class Task {
 public:
  Task() = default;
  /// Where no thread can be had, the work is done here.
  Task(ThreadPool& pool, std::uint64_t owner, Endpoint& waiter, std::function<Result()> work)
      : state_(std::make_shared<State>()) {
    state_->work = std::move(work);
    const auto run = [weak_state = std::weak_ptr(state_), weak_waiter = waiter.weak_from_this()] {
      if (const auto state = weak_state.lock()) {
        state->problem = attempt([&] { state->run(); });
        state->is_done = true;
      }
      if (const auto endpoint = weak_waiter.lock()) endpoint->wake();
    };
    if (attempt([&] { pool.run(owner, run); })) run();
  }

  /// On the node's pool, as work for the waiter's session.
  Task(Endpoint& waiter, std::function<Result()> work)
      : Task(*waiter.node_->pool, waiter.session_, waiter, std::move(work)) {}

  /// True from its start until it is taken.
  explicit operator bool() const { return state_ != nullptr; }
  bool is_running() const { return state_ && !state_->is_done; }
  bool is_done() const { return state_ && state_->is_done; }
  /// Empties a task that is not running, and throws what its work did.
  Result take() {
    const auto state = std::exchange(state_, nullptr);
    if (state && state->problem) throw Error(*state->problem);
    if constexpr (!std::is_void_v<Result>) return state ? std::move(state->result) : Result();
  }

 private:
  struct State {
    void run() {
      if constexpr (std::is_void_v<Result>) {
        std::exchange(work, nullptr)();
      } else {
        result = std::exchange(work, nullptr)();
      }
    }

    std::function<Result()> work;
    std::conditional_t<std::is_void_v<Result>, std::monostate, Result> result{};
    Outcome problem;
    std::atomic<bool> is_done = false;
  };

  std::shared_ptr<State> state_;
};

}  // namespace towline
