#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "base/crypto.h"
#include "base/error.h"
#include "base/socket.h"
#include "towline/tensor.h"

namespace towline {

inline testing::AssertionResult is_error(const Outcome& outcome, Code code, std::string_view words = {}) {
  if (!outcome) return testing::AssertionFailure() << "it succeeded";
  if (outcome->code() == code && std::string_view(outcome->what()).find(words) != std::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << name(outcome->code()) << ": " << outcome->what();
}

template <class Work>
testing::AssertionResult fails_with(Code code, std::string_view words, const Work& work) {
  return is_error(attempt(work), code, words);
}

/// The same sequence on every run.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}
  std::uint64_t below(std::uint64_t limit) { return engine_() % limit; }

 private:
  std::mt19937_64 engine_;
};

/// Bytes that are never zero, and depend on their position.
inline std::vector<char> pattern(std::size_t size, std::size_t seed = 0) {
  std::vector<char> bytes(size);
  for (std::size_t at = 0; at < size; ++at) bytes[at] = static_cast<char>((at + at / 251 + seed) % 255 + 1);
  return bytes;
}

inline Tensor view_of(std::vector<char>& bytes) {
  return {.data = bytes.data(), .shape = {std::ssize(bytes)}};
}

/// The two ends of a new connection, on a Unix socket or on TCP.
struct SocketPair {
  explicit SocketPair(bool local) {
    const Socket listener = Socket::listen(local ? SocketAddress::local("", cat("test-", random_id()))
                                                 : SocketAddress::resolve({"127.0.0.1", 0})[0]);
    const Signal never;
    near = Socket::connect(SocketAddress::near_end(listener.fd()), {never});
    listener.await_readable({never});
    far = listener.accept();
  }

  Socket near;
  Socket far;
};

}  // namespace towline
