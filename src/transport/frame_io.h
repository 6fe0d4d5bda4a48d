// Small frames on a socket that one thread has to itself.
#pragma once

#include <array>
#include <cstring>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/socket.h"
#include "wire/frame.h"

namespace towline {

/// Reads exactly one frame, so that what follows it stays in the socket.
inline std::string receive_frame(const Socket& socket, const Deadline& patience,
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
  FrameStream(const Socket& socket, const Signal& stop) : socket_(socket), patience_{stop} {}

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
  const Socket& socket_;
  Deadline patience_;
  std::array<char, wire::kMaxSmallFrame> buffer_{};
  std::string_view unread_{buffer_.data(), 0};
};

/// Tells the other end why it gets no further, if the socket takes that at once.
inline void turn_away(const Socket& socket, const Error& why) {
  // It must not take this node's shortage for its own.
  const char* where = why.code() == Code::kUnavailable ? "at the peer, " : "";
  const std::string frame = wire::encode(wire::Goodbye{why.code(), cat(where, why.what())});
  iovec piece = to_iovec(frame);
  attempt([&] { socket.send_some({&piece, 1}); });
}

/// Throws a goodbye's error, or kRefused for any other message than `Expected`.
template <class Expected>
Expected expect(std::string_view frame) {
  wire::Message message = wire::decode(frame);
  if (auto* expected = std::get_if<Expected>(&message)) return std::move(*expected);
  if (const auto* goodbye = std::get_if<wire::Goodbye>(&message)) {
    throw Error(goodbye->code, printable(goodbye->reason));
  }
  fail(Code::kRefused, "a message came out of turn");
}

}  // namespace towline
