#include "protocol/prepared.h"

#include <algorithm>

#include "base/heap_reserve.h"

namespace towline::protocol::prepared {
namespace {

[[noreturn]] void fail_for_index(std::uint32_t index, std::uint64_t count) {
  fail(Code::kInvalidArgument, "index ", index, " is out of range for a list of ", count, " pieces");
}

}  // namespace

std::vector<Range> choose(const std::vector<Range>& list, std::span<const std::uint32_t> indices) {
  std::vector<Range> pieces;
  pieces.reserve(indices.size());
  for (const std::uint32_t index : indices) {
    if (index >= list.size()) fail_for_index(index, list.size());
    pieces.push_back(list[index]);
  }
  return pieces;
}

// Indices mostly stay in one row for a while.
std::vector<Range> choose(const PreparedList& list, std::span<const std::uint32_t> indices) {
  if (list.ends.empty() || list.ends.back() == list.ends.size()) return choose(list.pieces, indices);
  std::vector<Range> pieces(indices.size());
  std::size_t row = 0;
  Range numbers;
  for (auto piece = pieces.begin(); const std::uint32_t index : indices) {
    if (index - numbers.offset >= numbers.length) {
      row = static_cast<std::size_t>(std::ranges::upper_bound(list.ends, index) - list.ends.begin());
      if (row == list.ends.size()) fail_for_index(index, list.ends.back());
      numbers.offset = row == 0 ? 0 : list.ends[row - 1];
      numbers.length = list.ends[row] - numbers.offset;
    }
    *piece++ = {list.pieces[row].offset + (index - numbers.offset) * list.strides[row],
                list.pieces[row].length};
  }
  return pieces;
}

wire::Pieces pieces_for(State& state, Session& session, const Operation& op) {
  const PreparedList* list = op.remote.list.get();
  if (list == nullptr || session.lists_sent.contains(list->id)) return {.source = &op.remote.pieces};
  const ReserveScope may_be_long(false);
  if (session.lists_sent.size() >= kMaxLists ||
      session.listed_pieces + list->pieces.size() > kMaxListedPieces) {
    return {choose(list->pieces, op.remote.pieces.indices)};
  }
  state.try_send(session.id, wire::Prepare{list->id, list->pieces});
  const ReserveScope bookkeeping;
  session.lists_sent.emplace(list->id, list->pieces.size());
  session.listed_pieces += list->pieces.size();
  return {.source = &op.remote.pieces};
}

void forget(State& state, std::uint64_t list) {
  for (const SessionId id : state.peers.open_sessions()) {
    Session& session = *state.peers.session(id);
    const auto sent = session.lists_sent.extract(list);
    if (!sent) continue;
    session.listed_pieces -= sent.mapped();
    state.send(id, wire::Prepare{list});
  }
}

void on_prepare(Session& session, wire::Prepare& prepare) {
  if (const auto earlier = session.lists.extract(prepare.list))
    session.listed_pieces -= earlier.mapped().size();
  if (prepare.pieces.empty()) return;
  session.listed_pieces += prepare.pieces.size();
  if (session.lists.size() >= kMaxLists || session.listed_pieces > kMaxListedPieces)
    malformed("too many lists are prepared");
  session.lists.emplace(prepare.list, std::move(prepare.pieces));
}

Layout layout_of(const Session& session, wire::Pieces& pieces) {
  if (pieces.layout.size() > 0) return std::move(pieces.layout);
  if (pieces.list == 0) return Layout::of_pieces(std::move(pieces.ranges));
  const auto list = session.lists.find(pieces.list);
  if (list == session.lists.end()) malformed("a request names a list that is not prepared");
  const ReserveScope may_be_long(false);
  return Layout::of_pieces(choose(list->second, pieces.indices));
}

}  // namespace towline::protocol::prepared
