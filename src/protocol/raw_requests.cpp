#include "protocol/raw_requests.h"

#include "protocol/peer_clock.h"

namespace towline::protocol {

void RawRequests::on_read(SessionId session, const wire::Read& read) {
  const RemoteRequestId claim{session, read.request};
  offers_.check_unused(claim);
  const Outcome problem =
      attempt([&] { offers_.lend_once(open(read.pieces, Right::kRead), claim, read.abilities); });
  if (problem) context_.send(session, wire::Deny{read.request, problem->code(), problem->what()});
}

void RawRequests::on_write(SessionId session, wire::Abilities abilities, wire::Write write) {
  const RemoteRequestId claim{session, write.request};
  const bool is_empty = write.pieces.empty();
  if (write.request == 0 || landings_.contains(claim) || !(is_empty || write.notes.empty())) {
    fail(Code::kRefused, "a write is malformed");
  }
  context_.emit(Extend{session, from_wire(write.permit)});
  const Outcome problem =
      attempt([&] { is_empty ? keep(std::move(write.notes)) : land(claim, abilities, write); });
  if (problem || is_empty) answer(claim, problem, is_empty ? regions_.table().oldest_exposed() : 0);
}

// An unknown write has been answered already.
void RawRequests::on_revoke(RemoteRequestId claim) {
  const auto found = landings_.find(claim);
  if (found != landings_.end()) pulls_.fail(found->second, Error(Code::kCancelled, "the writer gave up"));
}

void RawRequests::on_session_closed(SessionId session, const Error& why) {
  for (auto at = landings_.lower_bound({session, 0}); at != landings_.end() && at->first.session == session;
       ++at) {
    pulls_.fail(at->second, why);
  }
}

bool RawRequests::on_pull_ended(OpId op, const Outcome& outcome) {
  const auto claim = claims_.extract(op);
  if (!claim) return false;
  landings_.erase(claim.mapped());
  // The writer will try again, and its idea of this node's clock may be what let the permit lapse.
  if (outcome && outcome->code() == Code::kTimeout) {
    context_.send(claim.mapped().session, wire::Heartbeat{to_wire(context_.now)});
  }
  answer(claim.mapped(), outcome);
  return true;
}

std::vector<Note> RawRequests::take_notes() {
  note_bytes_ = 0;
  return std::exchange(notes_, {});
}

OpId RawRequests::open(const std::vector<Range>& pieces, Right right) {
  if (closing_) fail(Code::kPeerLost, "the peer is closing its node");
  const OpId op = context_.new_id();
  const auto layout = std::make_shared<const Layout>(Layout::of_pieces(pieces));
  regions_.use(op, layout, right, "the peer");
  context_.emit(Open{op, layout, right == Right::kWrite});
  return op;
}

void RawRequests::land(RemoteRequestId claim, wire::Abilities abilities, wire::Write& write) {
  if (landings_.size() >= kMaxRequestsPerSession) {
    fail(Code::kUnavailable, "the peer takes at most ", kMaxRequestsPerSession, " writes at once");
  }
  const OpId op = open(write.pieces, Right::kWrite);
  landings_.emplace(claim, op);
  claims_.emplace(op, claim);
  // Only a grant can carry a checksum.
  if (write.payload.empty() || pulls_.verifies()) {
    return pulls_.fetch(op, {.timeout = max_lease_, .into_pool = false, .push = claim.request}, claim.session,
                        abilities);
  }
  pulls_.adopt(op, {}, claim.request);
  context_.emit(
      StartPull{op,
                claim.session,
                {.request = op, .route = wire::Route::kInline, .payload = std::move(write.payload)}});
}

void RawRequests::keep(std::vector<Note> notes) {
  for (Note& note : notes) {
    const std::uint64_t bytes = note.name.size() + note.text.size();
    if (notes_.size() >= kMaxNotes || note_bytes_ + bytes > kMaxNoteBytes) {
      fail(Code::kUnavailable, "the peer has ", notes_.size(),
           " notes that nobody has taken, and no room for more");
    }
    note_bytes_ += bytes;
    notes_.push_back(std::move(note));
  }
}

void RawRequests::answer(RemoteRequestId claim, const Outcome& outcome, std::uint64_t oldest_region) {
  wire::Written written{.request = claim.request, .landed = !outcome, .oldest_region = oldest_region};
  if (outcome) std::tie(written.code, written.reason) = std::pair(outcome->code(), outcome->what());
  context_.send(claim.session, std::move(written));
}

}  // namespace towline::protocol
