// What must hold of one process after each of its turns.
#include <bit>

#include "base/overloaded.h"
#include "process.h"

namespace towline::sim {
namespace {

// A bit for each page of a pool.
std::uint64_t bits_of(const Slot& slot) {
  std::uint64_t bits = 0;
  for (const Range extent : slot.extents()) {
    bits |= ((std::uint64_t{1} << extent.length / kPage) - 1) << extent.offset / kPage;
  }
  return bits;
}

}  // namespace

bool Process::is_at_rest() const {
  Stats stats;
  engine_.report(stats);
  const auto is_own_watch = [](const auto& entry) { return entry.second.verb == "own watch"; };
  return std::ranges::all_of(entries_, is_own_watch) && slots_.empty() && lent_.empty() &&
         engine_.is_idle() &&
         stats.pool_bytes_used + stats.pool_waiters + stats.offers + stats.leases + stats.waiting_readers +
                 stats.gets + stats.pushes + stats.deliveries + stats.takes ==
             0;
}

// A frozen process reports when it thaws, and a stalled thread is waited for only so long. A write that a
// thaw finds unanswered still waits for its permit to lapse.
void Process::expect_end(OpId op) {
  const auto found = entries_.find(op);
  if (found == entries_.end() || found->second.has_finished) return;
  Entry& entry = found->second;
  entry.overdue_since =
      std::max({entry.overdue_since.value_or(schedule_.now()), thaws_at_, entry.extended_until});
  const Duration slack = 10ms + (entry.write ? protocol::Writes::kPermit + protocol::Writes::kGrace : 0s);
  const Time limit =
      std::clamp(stalled_until_, *entry.overdue_since, *entry.overdue_since + protocol::kFenceTimeout) +
      slack;
  require(schedule_.now() < limit,
          cat("promise 3: ", entry.verb, ' ', op, " at ", host_.address(), " ends by its deadline"));
  later(limit - schedule_.now(), [this, op] { expect_end(op); });
}

void Process::check_message(const End& end, const wire::Message& message) {
  if (const auto* goodbye = std::get_if<wire::Goodbye>(&message)) {
    require(goodbye->code == Code::kPeerLost || goodbye->code == Code::kExpired,
            "honest nodes find no fault in each other, but one says: " + goodbye->message);
    if (goodbye->code == Code::kExpired) check_verdict(end);
  }
  const OpId op = std::visit(Overloaded{[](const wire::Get& asked) { return asked.request; },
                                        [](const wire::Read& read) { return read.request; },
                                        [](const wire::Write& write) { return write.request; },
                                        [](const wire::Announce& announce) { return announce.push; },
                                        [](const auto& /*other*/) { return OpId{0}; }},
                             message);
  if (op == 0) return;
  const auto* get = std::get_if<wire::Get>(&message);
  if (get != nullptr && !get->wait && get->push == 0) extend(entries_.at(op), Duration::max());
  const Process& peer = *end.far->process;
  const auto first = entries_.at(op).asked.emplace(end.address, peer.incarnation()).first;
  require(first->second == peer.incarnation(),
          "promise 5: what was meant for one process reaches no later one");
}

// A peer is dropped for its silence. Of several freezes during one silence, only the first is an excuse.
void Process::check_verdict(const End& end) const {
  const Duration timeout = to_duration(host_.options.peer_timeout, "");
  const Duration silence = clock() - end.heard;
  require(silence >= timeout, "promise 4: a peer is not dropped before peer_timeout");
  const bool has_excuse =
      thaws_at_ - froze_at_ > timeout / 2 && schedule_.now() - silence > thawed_before_ + 10ms;
  require(!has_excuse || schedule_.now() - thaws_at_ > 100ms,
          "promise 4: a node that was frozen listens before it judges");
}

void Process::check_unused(const Slot& slot, OpId except) const {
  require(bits_of(slot) >> pool_.size == 0 && (pages_in_use(except) & bits_of(slot)) == 0,
          "promise 1: pool memory that is in use is not handed out");
}

void Process::check_sessions() const {
  const Duration timeout = to_duration(host_.options.peer_timeout, "") + 5ms;
  if (schedule_.now() - thaws_at_ < timeout) return;
  for (const auto& [session, end] : sessions_) {
    require(clock() - end->heard < timeout, "promise 4: a silent peer is dropped at peer_timeout");
  }
}

// Only the engine knows where a delivery lies until it is filled or taken.
void Process::check_accounts() const {
  Stats stats;
  engine_.report(stats);
  const std::uint64_t known = std::popcount(pages_in_use()) * kPage;
  require(stats.pool_bytes_used >= known &&
              stats.pool_bytes_used <= known + stats.deliveries * kMostPages * kPage,
          "the pool counts what is in use, and no more");
  require(stats.pool_bytes_used + stats.cache_bytes <= stats.pool_bytes &&
              stats.pool_largest_gap <= stats.pool_bytes - stats.pool_bytes_used &&
              stats.cache_bytes >= stats.cache_items * kPage &&
              stats.cache_bytes <= stats.cache_items * kMostPages * kPage,
          "the pool's accounts add up");
  require(stats.leases >= lent_.size() && stats.sessions == sessions_.size(),
          "leases and sessions are counted");
  require(stats.offers + stats.pushes + stats.gets + stats.takes <= entries_.size(),
          "operations are counted");
}

std::uint64_t Process::pages_in_use(OpId except) const {
  std::uint64_t pages = 0;
  for (const auto& slot : slots_) pages |= bits_of(slot->slot);
  for (const auto& [op, entry] : entries_) {
    if (entry.slot && op != except) pages |= bits_of(entry.slot->slot);
  }
  return pages;
}

}  // namespace towline::sim
