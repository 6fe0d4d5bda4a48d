#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "base/crypto.h"
#include "base/error.h"
#include "base/poller.h"
#include "net/stream.h"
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

inline void await_input(int fd) {
  while (!await_ready(fd, false, kNever, {})) {
  }
}

/// The two ends of a new connection, on a Unix socket or on TCP.
struct SocketPair {
  explicit SocketPair(bool local) {
    const Socket listener = Socket::listen(local ? SocketAddress::local("", cat("test-", random_id()))
                                                 : SocketAddress::resolve({"127.0.0.1", 0})[0]);
    const SocketAddress address = SocketAddress::near_end(listener.fd());
    near = Socket::open(address);
    while (!near.connect(address)) await_ready(near.fd(), true, kNever, {});
    await_input(listener.fd());
    far = listener.accept();
  }

  Socket near;
  Socket far;
};

/// The same on TCP, as streams that are ready for bytes.
struct StreamPair {
  explicit StreamPair(bool encrypted, std::uint64_t records_per_key = net::Tls::Settings().records_per_key) {
    SocketPair sockets(false);
    near = net::Stream(std::move(sockets.near));
    far = net::Stream(std::move(sockets.far));
    if (!encrypted) return;
    near.encrypt({true, "the key of a test", records_per_key});
    far.encrypt({false, "the key of a test", records_per_key});
    for (bool is_done = false; !is_done; is_done = far.shake_hands()) near.shake_hands();
  }

  net::Stream near;
  net::Stream far;
};

}  // namespace towline
