#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>

namespace towline {

/// Why a call or an operation failed. The numbers travel on the wire and never change.
enum class Code : std::uint8_t {
  kTimeout = 1,          ///< The deadline passed.
  kCancelled = 2,        ///< It was cancelled, here or by another node, or its node closed.
  kExpired = 3,          ///< The offer or the lease ended before the read did.
  kNotFound = 4,         ///< The key is absent and the caller would not wait.
  kPeerLost = 5,         ///< The peer died, fell silent or closed.
  kPoolFull = 6,         ///< The pool had no room by the deadline.
  kRefused = 7,          ///< The token, the version or the protocol does not match.
  kUnavailable = 8,      ///< A transport, a device or a resource cannot be had, here or at the peer.
  kInvalidArgument = 9,  ///< The call is wrong, and changed nothing.
  kUnfenced = 10,        ///< A copy could not be stopped. The only code that does not free the buffer.
  kPending = 11,         ///< A wait ran out. The operation goes on.
  kCorrupt = 12,         ///< With `checksum`: the destination does not hold what the source had.
};

/// The name of the Python exception for `code`, such as "PeerLost".
std::string_view name(Code code);

/// The cause of an error, more exactly than its code gives it. The numbers travel on the wire, so new ones go
/// at the end.
enum class Reason : std::uint8_t {
  kOther,
  // Reaching a peer.
  kNameNotFound,
  kNobodyListens,
  kUnreachable,
  kNoAnswer,     ///< The peer was reached, and has not answered.
  kForeignPeer,  ///< It is no Towline node.
  kVersion,
  kToken,
  kEncryption,  ///< The two ends disagree on `encrypt`, or TLS has failed.
  kStranger,    ///< Without a token: another user or another host.
  kNoTransport,
  kMalformed,  ///< The peer has broken the protocol.
  // Losing one.
  kPeerSilent,
  kPeerClosed,
  kConnectionLost,
  // Items.
  kKeyNotOffered,
  kReadersUsedUp,
  kKeyInUse,
  kReplaced,
  kTtlPassed,
  kLeaseEnded,
  kNoDelivery,
  kMismatch,  ///< The item does not fit `out`, or an earlier item.
  kCopyUnfinished,
  kPermitLapsed,
  // Memory.
  kTooLarge,  ///< No wait could make room.
  kNoRoom,
  kOverlap,
  kNotRegistered,
  kMemoryGone,  ///< It was unmapped or made inaccessible.
  kDevice,      ///< A GPU or a NIC has failed.
  // This node.
  kByCaller,
  kByPeer,
  kNodeClosed,
  kLimit,  ///< A limit of docs/reference/limits.md.
  kOutOfResources,
  kBadSetting,
  // Streams.
  kStreamEnded,
  kAborted,
  kWindowFull,
  kNoChunk,
  // What has become of a key.
  kAlreadyRead,
  kWithdrawn,
  kPushedInstead,
};

/// Such as "key_not_offered".
std::string_view name(Reason reason);

/// The one exception that Towline throws. `what()` names the call, the peer, the cause and any hint. Programs
/// should act on the fields, as the wording may change.
class Error : public std::exception {
 public:
  struct Details {
    std::string message;
    Reason reason = Reason::kOther;
    std::string peer{};
    std::string hint{};
  };

  Error(Code code, const std::string& message);
  Error(Details details, Code code);
  Error(const Error&) = default;
  Error& operator=(const Error&) = default;

  const char* what() const noexcept override { return details_->message.c_str(); }
  Code code() const noexcept { return code_; }
  Reason reason() const noexcept { return details_->reason; }
  /// The address of the other node, or empty if the error concerns none.
  const std::string& peer() const noexcept { return details_->peer; }
  /// What to do about it, or empty.
  const std::string& hint() const noexcept { return details_->hint; }

 private:
  Code code_;
  /// Threads share it through copies of one error. std::runtime_error counts its references inside the C++
  /// runtime, where ThreadSanitizer cannot follow, and so would be reported as a race.
  std::shared_ptr<const Details> details_;
};

}  // namespace towline
