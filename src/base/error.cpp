#include "base/error.h"

#include <sys/resource.h>

#include <array>
#include <system_error>

namespace towline {

std::string_view name(Code code) {
  static constexpr std::array<std::string_view, 13> kNames = {
      "Error",   "Timeout",     "Cancelled",       "Expired",  "NotFound", "PeerLost", "PoolFull",
      "Refused", "Unavailable", "InvalidArgument", "Unfenced", "Pending",  "Corrupt"};
  const auto index = static_cast<std::size_t>(code);
  return kNames[index < kNames.size() ? index : 0];
}

std::string_view name(Reason reason) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"other",           "name_not_found", "nobody_listens",  "unreachable",
       "no_answer",       "foreign_peer",   "version",         "token",
       "encryption",      "stranger",       "no_transport",    "malformed",
       "peer_silent",     "peer_closed",    "connection_lost", "key_not_offered",
       "readers_used_up", "key_in_use",     "replaced",        "ttl_passed",
       "lease_ended",     "no_delivery",    "mismatch",        "copy_unfinished",
       "permit_lapsed",   "too_large",      "no_room",         "overlap",
       "not_registered",  "memory_gone",    "device",          "by_caller",
       "by_peer",         "node_closed",    "limit",           "out_of_resources",
       "bad_setting",     "stream_ended",   "aborted",         "window_full",
       "no_chunk",        "already_read",   "withdrawn",       "pushed_instead"});
  const auto index = static_cast<std::size_t>(reason);
  return kNames.at(index < kNames.size() ? index : 0);
}

Error::Error(Code code, const std::string& message) : Error({message}, code) {}

Error::Error(Details details, Code code)
    : code_(code), details_(std::make_shared<Details>(std::move(details))) {}

ErrorBuilder::ErrorBuilder() { text_.imbue(std::locale::classic()); }

Error ErrorBuilder::finish(Code code) {
  details_.message = std::move(text_).str();
  return {std::move(details_), code};
}

void ErrorBuilder::add(Reason reason) { details_.reason = reason; }

void ErrorBuilder::add(const Hint& hint) {
  if (hint.text.empty()) return;
  details_.hint = hint.text;
  text_ << "; " << hint.text;
}

void ErrorBuilder::add(AtPeer peer) {
  if (!peer.address.empty()) details_.peer = peer.address;
}

void ErrorBuilder::add(const Error& cause) {
  text_ << cause.what();
  if (details_.reason == Reason::kOther) details_.reason = cause.reason();
  if (details_.peer.empty()) details_.peer = cause.peer();
  if (details_.hint.empty()) details_.hint = cause.hint();
}

// Made beforehand, and never destroyed, as threads may outlive statics.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
static const Error& kNoMemory =
    *new Error({"out of resources: no memory is left", Reason::kOutOfResources}, Code::kUnavailable);

Error out_of_resources(const std::exception& cause) {
  try {
    return make_error(Code::kUnavailable, Reason::kOutOfResources, "out of resources: ", cause.what());
  } catch (const std::exception&) {
    return kNoMemory;
  }
}

Error errno_error(int number) {
  const std::string text = std::generic_category().message(number);
  if (rlimit files{}; number == EMFILE && ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    return make_error(Code::kUnavailable, Reason::kOutOfResources, text,
                      hint("raise the limit of ", files.rlim_cur, " open files (ulimit -n)"));
  }
  const bool is_shortage = number == ENFILE || number == ENOMEM || number == ENOBUFS || number == ENOSPC;
  return make_error(Code::kUnavailable, is_shortage ? Reason::kOutOfResources : Reason::kOther, text,
                    hint(number == ENFILE ? "raise fs.file-max" : ""));
}

void fail_errno(Code code, std::string_view what, int number) { fail(code, what, ": ", errno_error(number)); }

}  // namespace towline
