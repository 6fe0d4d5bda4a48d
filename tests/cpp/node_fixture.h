// Two whole nodes in one process, on each path that node_test.cpp lists.
#pragma once

#include <future>
#include <thread>

#include "support.h"
#include "towline/towline.h"

namespace towline {

// ThreadSanitizer sees only one of the two mappings of a pool or a ring, so it reports no race on lent pages.
class Nodes : public testing::TestWithParam<Options> {
 protected:
  static Options options() {
    Options chosen = GetParam();
    chosen.pool = 64 * kMiB;
    chosen.peer_timeout = Seconds(60);
    chosen.threads = chosen.streams = 3;
    return chosen;
  }

  template <class Work>
  static void in_parallel(int count, const Work& work) {
    std::vector<std::future<void>> running;
    running.reserve(static_cast<std::size_t>(count));
    for (int index = 0; index < count; ++index) {
      running.push_back(std::async(std::launch::async, work, index));
    }
    for (auto& one : running) one.get();
  }

  Node source{options()};
  Node reader{options()};
};

/// False if it has not come true in half a minute.
template <class Condition>
bool becomes_true(const Condition& condition) {
  for (const Time deadline = Clock::now() + std::chrono::seconds(30); !condition();) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

inline Outcome end_of(const Op& op) {
  return attempt([&] { op.result(Seconds(60)); });
}

inline std::span<char> bytes_in(const Tensor& tensor) {
  return {static_cast<char*>(tensor.data), static_cast<std::size_t>(tensor.shape.at(0))};
}

inline std::uint64_t start_of(const std::vector<char>& bytes) {
  return reinterpret_cast<std::uint64_t>(bytes.data());
}

inline void expose_all(const Node& node, const std::vector<char>& bytes) {
  node.raw().expose(std::array{start_of(bytes)}, std::array{std::uint64_t{bytes.size()}});
}

}  // namespace towline
