#include "protocol/repeats.h"

namespace towline::protocol {

void Repeats::compare(RemoteRequestId claim, OpId push, wire::Abilities abilities, Earlier earlier) {
  if (ops_.size() >= kMaxRequestsPerSession) {
    fail(Code::kUnavailable, "the peer compares at most ", kMaxRequestsPerSession,
         " repeated pushes at once");
  }
  if (earlier.checksum == 0 && earlier.parcel == 0 && earlier.returned == 0) {
    fail(Code::kUnavailable, "the key's delivery was taken before this push could be compared with it");
  }
  const OpId op = context_.new_id();
  Fill fill{op, {}, std::make_shared<Manifest>(), 0, earlier.returned};
  if (earlier.checksum == 0 && earlier.parcel != 0) {
    shelf_.hold_for(op, earlier.parcel);
    fill.slot = shelf_.at(earlier.parcel).slot;
    fill.manifest = shelf_.at(earlier.parcel).manifest;
  }
  context_.emit(std::move(fill));
  ops_.emplace(claim, op);
  claims_.emplace(op, claim);
  pulls_.fetch(op, {.into_pool = false, .push = push, .compares_with = earlier.checksum}, claim.session,
               abilities);
}

std::optional<RemoteRequestId> Repeats::conclude(OpId op) {
  const auto ended = claims_.extract(op);
  if (!ended) return std::nullopt;
  ops_.erase(ended.mapped());
  return ended.mapped();
}

void Repeats::stop(RemoteRequestId claim) {
  const auto stopped = ops_.extract(claim);
  if (!stopped) return;
  claims_.erase(stopped.mapped());
  pulls_.fail(stopped.mapped(), Error(Code::kCancelled, "the push has ended"));
}

void Repeats::stop_all(SessionId session) {
  for (auto at = ops_.lower_bound({session, 0}); at != ops_.end() && at->first.session == session;) {
    stop((at++)->first);
  }
}

Error key_in_use(std::string_view difference) {
  return make_error(Code::kInvalidArgument,
                    "the key names another delivery that has not been taken: ", difference,
                    "; use a new key, or push again once that one is taken");
}

}  // namespace towline::protocol
