// Small frames on a socket that one thread has to itself.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "base/socket.h"
#include "wire/frame.h"

namespace towline {

/// Reads exactly one frame, so that what follows it stays in the socket.
inline std::string receive_frame(const Socket& socket, const Patience& patience,
                                 std::vector<Fd>* files = nullptr, std::size_t limit = wire::kMaxSmallFrame) {
  std::string frame(wire::kLengthBytes, '\0');
  socket.receive_all(frame, patience, files);
  frame.resize(wire::frame_size(frame, limit).value_or(0));
  socket.receive_all(std::span(frame).subspan(wire::kLengthBytes), patience, files);
  return frame;
}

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
