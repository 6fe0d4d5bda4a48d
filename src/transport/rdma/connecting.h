#pragma once

#include <future>
#include <memory>

#include "base/threads.h"
#include "transport/rdma/nic.h"

namespace towline::rdma {

/// Connects a pair on a thread of its own. On RoCE the kernel first looks for the other NIC, and takes a
/// second to give up; a lane may have dozens to try. Nothing else may use the pair until the result is ready.
inline std::future<Outcome> start_connecting(std::shared_ptr<QueuePair> pair, const wire::QueueEnd& other) {
  const auto done = std::make_shared<std::promise<Outcome>>();
  std::future<Outcome> outcome = done->get_future();
  Threads().spawn("towline-join", [pair = std::move(pair), other, done]() mutable {
    const Outcome problem = attempt([&] { pair->connect(other); });
    pair.reset();
    done->set_value(problem);
  });
  return outcome;
}

inline bool is_ready(const std::future<Outcome>& outcome, Duration patience = {}) {
  return outcome.wait_for(patience) == std::future_status::ready;
}

}  // namespace towline::rdma
