#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/socket_address.h"

namespace towline::net {

/// Looks names up on a bounded number of threads. Those who ask for one host share a lookup, so a name that
/// hangs takes only one thread.
class Resolver {
 public:
  struct Answer {
    std::vector<std::uint64_t> askers;
    /// With port 0.
    std::vector<SocketAddress> addresses{};
    Outcome error{};
  };

  /// `wake` says that `take_answers` has work. It runs on any thread, perhaps after the resolver has gone.
  explicit Resolver(std::function<void()> wake) : wake_(std::move(wake)) {}

  void ask(const std::string& host, std::uint64_t asker);
  /// Also starts the lookups that wait for a thread.
  std::vector<Answer> take_answers();

 private:
  struct Lookup {
    Answer answer;
    /// Not valid until it has a thread.
    std::future<std::vector<SocketAddress>> result;
  };

  /// True once it has its addresses.
  bool advance(const std::string& host, Lookup& lookup);

  std::function<void()> wake_;
  std::map<std::string, Lookup> lookups_;
  std::size_t threads_ = 0;
};

}  // namespace towline::net
