#include "towline/raw.h"

#include "base/address.h"
#include "node/runtime.h"
#include "protocol/prepared.h"
#include "protocol/regions.h"

namespace towline {

using protocol::Verb;
using Numbers = std::span<const std::uint64_t>;

void Raw::expose(Numbers addresses, Numbers lengths) const {
  runtime_->usable().expose(inspect(calls::ranges_of(addresses, lengths)));
}

Op Raw::withdraw_async(std::uint64_t address, std::uint64_t length) const {
  return runtime_->usable().withdraw_region({address, length});
}

std::vector<std::array<std::uint64_t, 2>> Raw::exposed() const {
  std::vector<std::array<std::uint64_t, 2>> rows;
  const auto list = [](const protocol::State& state) { return state.regions.all_exposed(); };
  for (const Range region : runtime_->usable().with_state(list))
    rows.push_back({region.offset, region.length});
  return rows;
}

std::optional<std::size_t> Raw::first_unexposed(Numbers addresses, Numbers lengths) const {
  constexpr std::ptrdiff_t kPerTurn = 4096;
  const std::vector<Range> pieces = calls::ranges_of(addresses, lengths);
  for (auto from = pieces.begin(); from != pieces.end();) {
    const auto end = from + std::min(kPerTurn, pieces.end() - from);
    from = runtime_->usable().with_state([&](const protocol::State& state) {
      return std::find_if(from, end, [&](Range piece) {
        return piece.length > 0 &&
               (piece.end() < piece.offset || !state.regions.is_exposed(piece, Right::kRead));
      });
    });
    if (from != end) return from - pieces.begin();
  }
  return std::nullopt;
}

Op Raw::read(const std::string& peer, const Pieces& pieces, const RawOptions& options) const {
  return runtime_->usable().start(calls::transfer(Verb::kRead, peer, pieces, options));
}

bool Raw::read_directly(const std::string& peer, const Pieces& pieces) const {
  return runtime_->usable().read_directly(Address::canonical(peer), pieces, 0);
}

Op Raw::write(const std::string& peer, const Pieces& pieces, const RawOptions& options) const {
  return runtime_->usable().start(calls::transfer(Verb::kWrite, peer, pieces, options));
}

std::shared_ptr<const PreparedList> Raw::prepare(Numbers addresses, Numbers lengths) const {
  static std::atomic<std::uint64_t> last_id = 0;
  if (lengths.size() > kMaxPieces)
    fail(Code::kInvalidArgument, Reason::kLimit, "the list has ", lengths.size(), " pieces; the limit is ",
         kMaxPieces);
  const auto list =
      std::make_shared<PreparedList>(PreparedList{++last_id, calls::ranges_of(addresses, lengths)});
  return {
      list.get(), [list, weak = std::weak_ptr(runtime_)](const PreparedList* /*same*/) {
        const auto runtime = weak.lock();
        if (!runtime || runtime->is_inherited()) return;
        attempt([&] {
          runtime->with_state([&](protocol::State& state) { protocol::prepared::forget(state, list->id); });
        });
      }};
}

std::shared_ptr<const PreparedList> Raw::prepare(Numbers addresses, Numbers lengths, Numbers strides,
                                                 Numbers counts) const {
  constexpr std::uint64_t kMostNumbers = std::uint64_t{1} << 32U;
  if (strides.size() != lengths.size() || counts.size() != lengths.size())
    fail(Code::kInvalidArgument, "each row needs one stride and one count");
  if (counts.size() <= kMaxPieces && std::ranges::all_of(counts, [](std::uint64_t n) { return n == 1; }))
    return prepare(addresses, lengths);
  const auto list = std::make_shared<PreparedList>(PreparedList{0, calls::ranges_of(addresses, lengths)});
  list->strides.assign(strides.begin(), strides.end());
  for (std::uint64_t total = 0, row = 0; row < counts.size(); ++row) {
    std::uint64_t last = 0;
    if (counts[row] > kMostNumbers - total)
      fail(Code::kInvalidArgument, Reason::kLimit, "the list has more than ", kMostNumbers, " pieces");
    if (counts[row] == 0 || __builtin_mul_overflow(strides[row], counts[row] - 1, &last) ||
        __builtin_add_overflow(last, addresses[row], &last)) {
      fail(Code::kInvalidArgument, "row ", row, " has no piece, or reaches outside any memory");
    }
    list->ends.push_back(total += counts[row]);
  }
  return list;
}

std::shared_ptr<const PreparedTransfer> Raw::prepare(Direction direction, const Pieces& pieces) {
  return std::make_shared<PreparedTransfer>(calls::prepare(direction, pieces));
}

std::shared_ptr<const PreparedTransfer> Raw::prepare(Direction direction, const Chosen& here,
                                                     const Chosen& there) {
  return std::make_shared<PreparedTransfer>(calls::prepare(direction, here, there));
}

Op Raw::start(const std::string& peer, const PreparedTransfer& transfer, const RawOptions& options) const {
  return runtime_->usable().start(calls::transfer(peer, transfer, options));
}

bool Raw::read_directly(const std::string& peer, const PreparedTransfer& transfer,
                        std::uint64_t incarnation) const {
  const wire::Pieces& pieces = transfer.there;
  if (transfer.direction != Direction::kRead || !transfer.here.is_one_run() ||
      pieces.ranges.size() + pieces.indices.size() != 1)
    return false;
  const Range here = transfer.here.bounds();
  const Range there = transfer.list ? transfer.list->pieces[pieces.indices.front()] : pieces.ranges.front();
  const Pieces piece{{&here.offset, 1}, {&there.offset, 1}, {&here.length, 1}};
  return runtime_->usable().read_directly(Address::canonical(peer), piece, incarnation);
}

std::uint64_t Raw::size_of(const PreparedTransfer& transfer) { return transfer.here.size(); }

Op Raw::read(const std::string& peer, const Chosen& here, const Chosen& there,
             const RawOptions& options) const {
  return runtime_->usable().start(calls::transfer(Verb::kRead, peer, here, there, options));
}

Op Raw::write(const std::string& peer, const Chosen& here, const Chosen& there,
              const RawOptions& options) const {
  return runtime_->usable().start(calls::transfer(Verb::kWrite, peer, here, there, options));
}

bool Raw::is_connected(const std::string& peer) const {
  return runtime_->usable().with_state([address = Address::canonical(peer)](const protocol::State& state) {
    return state.peers.session_to(address) != nullptr;
  });
}

std::uint64_t Raw::probe(const std::string& peer, Seconds timeout, const Interrupt& interrupt) const {
  const Op op = runtime_->usable().start(calls::knock(Verb::kProbe, peer, {timeout}));
  Completion::of(op).await(interrupt);
  return Completion::of(op).number();
}

Op Raw::send_note(const std::string& peer, Note note, Seconds timeout) const {
  return runtime_->usable().start(
      calls::knock(Verb::kNote, peer, {.timeout = timeout, .note = std::move(note)}));
}

std::vector<Note> Raw::take_notes() const {
  return runtime_->usable().with_state(protocol::regions::take_notes);
}

}  // namespace towline
