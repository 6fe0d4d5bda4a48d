// The errors that several state machines give in the same words.
#pragma once

#include "protocol/state.h"

namespace towline::protocol {

template <class... Cause>
Error timed_out(const Operation& op, const Cause&... cause) {
  return make_error(Code::kTimeout, "timed out after ", format_duration(op.timeout), ": ", cause...);
}

/// The same error, with `address` as its peer.
inline Error of_peer(std::string_view address, const Error& why) {
  return make_error(why.code(), AtPeer{address}, why);
}

/// That, and its message starts such as "from host:port: ".
inline Error of_peer(std::string_view preposition, std::string_view address, const Error& why) {
  return make_error(why.code(), AtPeer{address}, preposition, ' ', address, ": ", why);
}

inline Error lacks_checksum() {
  return make_error(Code::kRefused, "this node has checksum=True, but the peer gives no checksum");
}

/// Throws kUnavailable if a session that has so many `requests` under way may have no more of them.
inline void check_request_limit(std::size_t count, std::string_view requests) {
  if (count < kMaxRequestsPerSession) return;
  fail(Code::kUnavailable, Reason::kLimit, "the peer takes at most ", kMaxRequestsPerSession, ' ', requests,
       " at once from one node");
}

}  // namespace towline::protocol
