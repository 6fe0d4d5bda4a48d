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
