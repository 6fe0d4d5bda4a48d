#include "protocol/prepared.h"

#include <algorithm>

#include "base/heap_reserve.h"

namespace towline::protocol::prepared {
namespace {

[[noreturn]] void fail_for_index(std::uint32_t index, std::uint64_t count) {
  fail(Code::kInvalidArgument, "index ", index, " is out of range for a list of ", count, " pieces");
}

// Indices in a row that name pieces of one row, whose first piece has that number.
struct RowPart {
  Range first;
  std::uint64_t stride;
  std::uint32_t number;
  std::span<const std::uint32_t> indices;
};

RowPart take_row(const PreparedList& list, std::span<const std::uint32_t>& indices) {
  const auto end = std::ranges::upper_bound(list.ends, indices.front());
  if (end == list.ends.end()) fail_for_index(indices.front(), list.ends.back());
  const auto row = static_cast<std::size_t>(end - list.ends.begin());
  const std::uint64_t number = row == 0 ? 0 : end[-1];
  const auto other = std::ranges::find_if(
      indices, [number, count = *end - number](std::uint32_t index) { return index - number >= count; });
  const std::span taken(indices.begin(), other);
  indices = indices.subspan(taken.size());
  return {list.pieces[row], list.strides[row], static_cast<std::uint32_t>(number), taken};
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

std::vector<Range> choose(const PreparedList& list, std::span<const std::uint32_t> indices) {
  if (list.ends.empty()) return choose(list.pieces, indices);
  std::vector<Range> pieces;
  pieces.reserve(indices.size());
  while (!indices.empty()) {
    const RowPart part = take_row(list, indices);
    for (const std::uint32_t index : part.indices)
      pieces.push_back({part.first.offset + (index - part.number) * part.stride, part.first.length});
  }
  return pieces;
}

std::optional<std::vector<Segment>> choose_pages(const PreparedList& list,
                                                 std::span<const std::uint32_t> indices) {
  constexpr std::size_t kFewestPages = 8;  // In the mean, as a segment costs far more than a piece.
  const std::size_t most = list.ends.empty() ? 0 : std::min(indices.size() / kFewestPages, kMaxTensors);
  if (most == 0) return std::nullopt;
  std::vector<Segment> segments;
  std::shared_ptr<const Positions> latest;
  for (std::vector<std::uint32_t> pages; !indices.empty();) {
    const RowPart part = take_row(list, indices);
    if (segments.size() == most || part.first.length == 0) return std::nullopt;
    pages.resize(part.indices.size());
    std::ranges::transform(part.indices, pages.begin(), [&](std::uint32_t at) { return at - part.number; });
    // The layers of a cache have the same pages.
    if (!latest || latest->values != pages) latest = std::make_shared<Positions>(pages);
    const Axis axis{pages.size(), static_cast<std::int64_t>(part.stride), latest};
    segments.push_back({part.first.offset, part.first.length, {axis}});
  }
  return segments;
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
  if (pieces.pages.size() > 0) return std::move(pieces.pages);
  if (pieces.layout.size() > 0) return std::move(pieces.layout);
  if (pieces.list == 0) return Layout::of_pieces(std::move(pieces.ranges));
  const auto list = session.lists.find(pieces.list);
  if (list == session.lists.end()) malformed("a request names a list that is not prepared");
  const ReserveScope may_be_long(false);
  return Layout::of_pieces(choose(list->second, pieces.indices));
}

}  // namespace towline::protocol::prepared
