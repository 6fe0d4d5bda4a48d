// Lists of pieces that travel once in a session, after which reads and writes name pieces by their numbers.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::prepared {

/// Caps the lists that one session keeps, and their pieces together. Past it, requests spell their pieces
/// out.
constexpr std::size_t kMaxLists = 4096;
constexpr std::size_t kMaxListedPieces = 4 * kMaxPieces;

/// Throws kInvalidArgument if an index is out of range.
std::vector<Range> choose(const std::vector<Range>& list, std::span<const std::uint32_t> indices);
std::vector<Range> choose(const PreparedList& list, std::span<const std::uint32_t> indices);
/// The same as lists of pages, each along one axis. Nothing unless the indices stay in each row for a while.
std::optional<std::vector<Segment>> choose_pages(const PreparedList& list,
                                                 std::span<const std::uint32_t> indices);

/// The peer's end of a read or a write, as it is to travel. Sends its list first, if the session lacks that.
wire::Pieces pieces_for(State& state, Session& session, const Operation& op);
/// Tells the peers that have the list that nothing will name it again.
void forget(State& state, std::uint64_t list);

void on_prepare(Session& session, wire::Prepare& prepare);
/// Throws kInvalidArgument, or kRefused if the session has no such list.
Layout layout_of(const Session& session, wire::Pieces& pieces);

}  // namespace towline::protocol::prepared
