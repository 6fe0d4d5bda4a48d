// A stream that one thread has to itself, and waits for.
#pragma once

#include <poll.h>

#include <array>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "base/poller.h"
#include "net/connection.h"

namespace towline {

/// When a blocking call gives up: with kCancelled once `stop` is raised, else with kTimeout.
struct Deadline {
  const Signal& stop;
  Time deadline = kNever;
};

class BlockingStream {
 public:
  explicit BlockingStream(net::Stream stream) : stream_(std::move(stream)) {}

  net::Stream& stream() const { return stream_; }
  int fd() const { return stream_.fd(); }
  std::size_t send_some(std::span<iovec> pieces, int flags = 0) const {
    return stream_.send_some(pieces, flags);
  }
  std::size_t receive_some(std::span<iovec> pieces) const { return stream_.receive_some(pieces); }

  void send_all(std::string_view bytes, const Deadline& patience, int flags = 0) const {
    while (!bytes.empty()) {
      iovec piece = to_iovec(bytes);
      const std::size_t sent = send_some({&piece, 1}, flags);
      bytes.remove_prefix(sent);
      if (sent == 0) await_writable(patience);
    }
    while (!stream_.flush()) await_writable(patience);
  }

  void receive_all(std::span<char> bytes, const Deadline& patience, std::vector<Fd>* files = nullptr) const {
    while (!bytes.empty()) {
      iovec piece{bytes.data(), bytes.size()};
      bytes = bytes.subspan(stream_.receive_some({&piece, 1}, files));
      if (!bytes.empty()) await_readable(patience);
    }
  }

  void await_readable(const Deadline& patience) const {
    if (!stream_.has_input()) await(POLLIN, patience);
  }
  void await_writable(const Deadline& patience) const { await(POLLOUT, patience); }

 private:
  void await(short events, const Deadline& patience) const {
    std::array<pollfd, 2> watched{{{fd(), events, 0}, {patience.stop.fd(), POLLIN, 0}}};
    while (::poll(watched.data(), watched.size(), milliseconds_until(patience.deadline)) <= 0) {
      if (Clock::now() >= patience.deadline) fail(Code::kTimeout, "the peer does not answer");
    }
    if (watched[1].revents != 0) fail(Code::kCancelled, "the connection was given up");
  }

  mutable net::Stream stream_;
};

/// Reads exactly one frame, so that what follows it stays in the socket.
inline std::string receive_frame(const BlockingStream& socket, const Deadline& patience,
                                 std::vector<Fd>* files = nullptr, std::size_t limit = wire::kMaxSmallFrame) {
  std::string frame(wire::kLengthBytes, '\0');
  socket.receive_all(frame, patience, files);
  frame.resize(wire::frame_size(frame, limit).value_or(0));
  socket.receive_all(std::span(frame).subspan(wire::kLengthBytes), patience, files);
  return frame;
}

/// Reads many frames with one system call, from a socket that carries nothing else.
class FrameStream {
 public:
  FrameStream(const BlockingStream& socket, const Signal& stop) : socket_(socket), patience_{stop} {}

  bool is_drained() const { return unread_.empty(); }

  /// Valid until the next call.
  std::string_view next() {
    while (true) {
      const std::size_t size = wire::frame_size(unread_, buffer_.size()).value_or(buffer_.size());
      if (size <= unread_.size()) return std::exchange(unread_, unread_.substr(size)).substr(0, size);
      std::memmove(buffer_.data(), unread_.data(), unread_.size());
      socket_.await_readable(patience_);
      iovec room{buffer_.data() + unread_.size(), buffer_.size() - unread_.size()};
      unread_ = {buffer_.data(), unread_.size() + socket_.receive_some({&room, 1})};
    }
  }

 private:
  const BlockingStream& socket_;
  Deadline patience_;
  std::array<char, wire::kMaxSmallFrame> buffer_{};
  std::string_view unread_{buffer_.data(), 0};
};

}  // namespace towline
