#include "protocol/regions.h"

#include "base/heap_reserve.h"
#include "base/safeguard.h"
#include "protocol/direct_reads.h"
#include "protocol/errors.h"
#include "protocol/offers.h"
#include "protocol/prepared.h"
#include "protocol/pulls.h"

namespace towline::protocol::regions {
namespace {

// A transfer is refused before it moves if its notes would find no room. They are queued whatever has come
// meanwhile, as the requests under way bound that.
void check_room(const State& state, const std::vector<Note>& notes) {
  std::uint64_t bytes = state.note_bytes;
  for (const Note& note : notes) bytes += note.name.size() + note.text.size();
  if (!notes.empty() && (state.notes.size() + notes.size() > kMaxNotes || bytes > kMaxNoteBytes)) {
    fail(Code::kUnavailable, Reason::kLimit, "the peer has ", state.notes.size(),
         " notes that nobody has taken, and no room for more");
  }
}

Item& open(State& state, const Session& session, wire::Pieces& pieces, Right right) {
  if (state.is_closing) fail(Code::kPeerLost, Reason::kPeerClosed, "the peer is closing its node");
  auto item = std::make_unique<Item>(Item::Kind::kExposed, nullptr, prepared::layout_of(session, pieces));
  item->right = right;
  check(state, *item, "the peer");
  return state.items.add(std::move(item));
}

void land(State& state, Session& session, wire::Write& write) {
  check_request_limit(session.landings.size(), "writes");
  Item& item = open(state, session, write.pieces, Right::kWrite);
  Operation& op = state.begin(Verb::kLand);
  op.item = &item;
  item.user = op.id;
  op.timeout = state.max_lease;
  op.pull.push = write.request;
  op.remote.notes = std::move(write.notes);
  session.landings.emplace(write.request, op.id);
  // Only a grant can carry a checksum.
  if (write.payload.bytes.empty() || state.verifies)
    return pulls::fetch(state, op, session.id, op.deadline());
  pulls::land(state, op, session, write.payload.bytes);
}

}  // namespace

void check(const State& state, Item& item, std::string_view whose) {
  if (!TOWLINE_WITHOUT(exposure_check)) state.regions.check_exposed(item.layout, item.right, whose);
  if (std::optional<Layout> located = state.regions.located(item.layout)) item.layout = std::move(*located);
}

std::vector<Id> withdraw(State& state, Operation& op, Range removed) {
  state.ops.set_role(op, Role::kWithdrawal);
  state.fence(op, std::nullopt);
  std::vector<Id> users;
  for (Item& item : state.items.all(Item::Kind::kExposed)) {
    if (!state.regions.is_stranded(item.layout, item.right, removed) ||
        TOWLINE_WITHOUT(waiting_for_region_users))
      continue;
    item.withdrawals.push_back(op.id);
    users.push_back(item.user);
  }
  op.number += users.size();
  if (op.number == 0) state.finish(op, std::nullopt);
  return users;
}

void on_quiet(State& state, OpId withdrawal) {
  Operation& op = *state.ops.find(withdrawal);
  if (--op.number == 0) state.finish(op, std::nullopt);
}

void on_read(State& state, Session& session, wire::Read& read) {
  Lease* lease = offers::add_lease(state, session, read.request, read.abilities);
  if (lease == nullptr) return;
  Item* item = nullptr;
  const Outcome problem = attempt([&] {
    check_room(state, read.notes);
    item = &open(state, session, read.pieces, Right::kRead);
  });
  if (problem) return offers::deny(state, *lease, *problem);
  if (read.abilities.attach && !read.abilities.verify)
    direct_reads::lease_region(state, session, item->layout);
  item->user = lease->id;
  lease->notes = std::move(read.notes);
  offers::lend(state, *lease, *item);
}

void on_write(State& state, Session& session, wire::Write& write) {
  if (write.request == 0 || session.landings.contains(write.request)) malformed("a write is malformed");
  on_permit(state, session, write.permit);
  const bool is_empty = write.pieces.empty();
  const Outcome problem = attempt([&] {
    check_heap_reserve();
    check_room(state, write.notes);
    is_empty ? queue_notes(state, write.notes) : land(state, session, write);
  });
  if (problem || is_empty)
    state.send(session.id, wire::Written{write.request, problem, false, state.regions.oldest_exposed()});
}

void on_permit(State& state, Session& session, std::uint64_t until) {
  session.permitted_until = std::max(session.permitted_until, from_wire(until));
  if (session.permit)
    state.actions.push_back({Action::Kind::kExtendPermit, session.id, session.permitted_until});
}

// An unknown write has been answered already.
void on_revoke(State& state, const Session& session, const wire::Revoke& revoke) {
  const auto found = session.landings.find(revoke.request);
  if (found == session.landings.end()) return;
  pulls::fail(state, *state.ops.find(found->second),
              make_error(Code::kCancelled, Reason::kByPeer, "the writer gave up"));
}

void on_landed(State& state, Operation& op, const Outcome& outcome) {
  if (Session* session = state.peers.session(op.session)) session->landings.erase(op.pull.push);
  if (!outcome) queue_notes(state, op.remote.notes);
  // The writer will try again, and its idea of this node's clock may be what let the permit lapse.
  if (outcome && outcome->code() == Code::kTimeout)
    state.send(op.session, wire::Heartbeat{to_wire(state.now)});
  state.send(op.session, wire::Written{op.pull.push, outcome, op.pull.is_released});
}

void queue_notes(State& state, std::vector<Note>& notes) {
  for (Note& note : notes) {
    state.note_bytes += note.name.size() + note.text.size();
    state.notes.push_back(std::move(note));
  }
}

std::vector<Note> take_notes(State& state) {
  state.note_bytes = 0;
  return std::exchange(state.notes, {});
}

}  // namespace towline::protocol::regions
