#include "transport/chunk_queue.h"

#include <algorithm>

#include "transport/endpoint.h"
#include "transport/lease_board.h"

namespace towline {
namespace {

constexpr Duration kYieldingWindow = std::chrono::milliseconds(1);
// A longer one may have been measured behind the very queue that yielding is to empty.
constexpr Duration kLongestRoundTrip = std::chrono::milliseconds(5);
// Each session that yields has that much ahead of the one with right of way.
constexpr std::uint64_t kLeastInFlight = 8 * kKiB;
constexpr std::uint64_t kLeastChunk = 64 * kKiB;

// The bytes a second at which a transfer would just make its deadline, behind what is in flight.
double needed_pace(const Transfer& transfer, std::uint64_t in_flight, Time now) {
  if (transfer.deadline() == kNever) return 0;
  const double left = std::max(Seconds(transfer.deadline() - now).count(), 1e-3);
  return static_cast<double>(transfer.unclaimed() + in_flight) / left;
}

// Without its transfer.
Chunk flight_of(const Chunk& chunk) {
  return {.range = chunk.range, .asked_at = chunk.asked_at, .in_flight = chunk.in_flight};
}

}  // namespace

ChunkRequest& ChunkRequest::operator=(ChunkRequest&& other) noexcept {
  std::swap(queue_, other.queue_);
  std::swap(chunk_, other.chunk_);
  return *this;
}

ChunkRequest::~ChunkRequest() {
  if (!queue_) return;
  const Chunk flown = flight_of(chunk_.front());
  if (TOWLINE_WITHOUT(asking_again)) chunk_.clear();
  queue_->settle(flown, std::move(chunk_), std::nullopt);
  queue_->wake_one();
}

void ChunkRequest::complete(wire::Answer answer, bool must_yield) {
  const std::shared_ptr<Transfer> transfer = chunk_.front().transfer;
  const Chunk flown = flight_of(chunk_.front());
  const Range range = std::exchange(chunk_.front().range, {});
  if (answer == wire::Answer::kLent) transfer->note_lent_pages();
  if (answer == wire::Answer::kLent || TOWLINE_WITHOUT(chunk_answer_check)) answer = wire::Answer::kHeld;
  const bool has_landed = answer == wire::Answer::kHeld && !transfer->gate().is_closed();
  const bool is_last = has_landed && (range.length == 0 || transfer->landed(range));
  // If the lease holds even after the last byte, the pages that were lent had not changed.
  const bool must_confirm = is_last && range.length > 0 && transfer->has_lent_pages();
  if (!must_confirm) chunk_.clear();
  std::exchange(queue_, nullptr)->settle(flown, std::move(chunk_), must_yield);
  if (answer == wire::Answer::kLeaseEnded) transfer->end(lease_ended());
  if (is_last && !must_confirm) transfer->end(std::nullopt);
  if (has_landed && !is_last) transfer->tell_progress(range);
}

ChunkQueue::ChunkQueue(std::shared_ptr<Intake> intake, protocol::SessionId session, Transport transport,
                       Duration round_trip)
    : intake_(std::move(intake)),
      session_(session),
      transport_(transport),
      yielding_window_(kYieldingWindow + 2 * std::min(round_trip, kLongestRoundTrip)) {}

void ChunkQueue::add(wire::RequestId request, std::shared_ptr<Transfer> transfer,
                     std::shared_ptr<const TransferPlan> plan) {
  Transfers::Entry entry{
      transfer->number(), transfer->destination().size(), {request, transfer, std::move(plan)}};
  {
    const std::lock_guard lock(mutex_);
    if (!late_.contains(entry.number)) timely_.add(std::move(entry));
  }
  wake_one();
}

void ChunkQueue::feed(Endpoint& endpoint) {
  while (const std::uint64_t most = endpoint.room()) {
    const auto self = shared_from_this();
    std::list<Chunk> chunk = take(endpoint, most);
    if (chunk.empty()) return;
    ChunkRequest request(self, std::move(chunk));
    wake_one();
    endpoint.post(std::move(request));
  }
}

bool ChunkQueue::has_work() const {
  const std::lock_guard lock(mutex_);
  return chunks_in_flight_ > 0 || has_waiting();
}

std::uint64_t ChunkQueue::chunks_completed() const {
  const std::lock_guard lock(mutex_);
  return chunks_completed_;
}

std::list<Chunk> ChunkQueue::take(Endpoint& endpoint, std::uint64_t most) {
  std::list<Chunk> spent;
  std::list<Chunk> taken(1);  // A range that has been claimed must not be lost to a failed allocation.
  const std::weak_ptr<Endpoint> asker = endpoint.weak_from_this();
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  std::erase_if(idle_, [&](const auto& one) { return !one.owner_before(asker) && !asker.owner_before(one); });

  is_yielding_ = is_told_to_yield_ || intake_->right_of_way.must_yield(session_, now) ||
                 intake_->bytes_in_flight >= Intake::kMostBytesInFlight;
  const std::uint64_t most_again = std::exchange(most, room(most));
  while (!again_.empty() && again_.front().transfer->gate().is_closed())
    spent.splice(spent.end(), again_, again_.begin());
  if (!again_.empty()) {
    // Its plan may have turned to a route with shorter chunks.
    Range& rest = again_.front().range;
    Chunk& next = taken.front() = again_.front();
    if (next.plan && rest.length > 0)
      next.range.length = std::min(rest.length, next.plan->chunk_bytes(rest.offset, most_again));
    rest = {next.range.end(), rest.length - next.range.length};
    if (rest.length == 0) again_.pop_front();
  } else if (auto chunk = most > 0 ? claim(most, now, spent) : std::nullopt) {
    taken.front() = std::move(*chunk);
  } else {
    if (endpoint.is_idle()) idle_.push_back(asker);
    return {};
  }
  if (chunks_in_flight_++ == 0) meter_.resume(now);
  bytes_in_flight_ += taken.front().range.length;
  intake_->bytes_in_flight += taken.front().range.length;
  taken.front().asked_at = now;
  taken.front().in_flight = bytes_in_flight_;
  return taken;
}

// A window has several chunks, so that the link does not run dry between them.
std::uint64_t ChunkQueue::room(std::uint64_t most) const {
  if (!is_yielding_ && (transport_ != Transport::kTcp || TOWLINE_WITHOUT(window_of_chunks))) return most;
  const auto yielding = static_cast<std::uint64_t>(meter_.pace() * yielding_window_.count());
  const std::uint64_t window = is_yielding_ ? std::max(yielding, kLeastInFlight) : window_.bytes();
  const std::uint64_t left =
      std::min(window - std::min(window, bytes_in_flight_), is_yielding_ ? window : window / 2);
  const std::uint64_t unit = window < 2 * kLeastChunk ? kLeastInFlight : kLeastChunk;
  return std::min(most, left / unit * unit);
}

std::optional<Chunk> ChunkQueue::claim(std::uint64_t most, Time now, std::list<Chunk>& spent) {
  while (!timely_.empty() || !late_.empty()) {
    Transfers& transfers = timely_.empty() ? late_ : timely_;
    Transfers::Entry& entry = *transfers.next();
    Chunk& whole = entry.work;
    Transfer& transfer = *whole.transfer;
    if (&transfers == &timely_ && is_too_late(transfer, now)) {
      late_.add(entry);
      timely_.remove(entry);
      continue;
    }
    const double needed = needed_pace(transfer, bytes_in_flight_, now);
    if (whole.needed_pace > 0 || (meter_.pace() > 0 && needed * kPaceMargin > meter_.pace())) {
      whole.needed_pace = needed;
      const std::shared_ptr<const Gate> gate(whole.transfer, &transfer.gate());
      intake_->right_of_way.bid({session_, needed, transfer.began(), gate}, now);
    }
    Chunk& chunk = spent.emplace_back(whole);
    const std::optional<Range> range = transfer.claim(
        whole.plan && transfer.unclaimed() > 0 ? whole.plan->chunk_bytes(transfer.claimed(), most) : most);
    if (transfer.unclaimed() == 0) transfers.remove(entry);
    if (!range) continue;
    chunk.range = *range;
    return chunk;
  }
  return std::nullopt;
}

// To start, a transfer needs time to spare. Once it has started, it gets the benefit of the doubt. With right
// of way, a session that shares the link may have all of it.
bool ChunkQueue::is_too_late(const Transfer& transfer, Time now) const {
  const double margin = transfer.has_started() ? kPaceMargin : 1 / kPaceMargin;
  const double best =
      std::max(best_pace_, transport_ == Transport::kShm ? 0 : intake_->right_of_way.pace(now));
  return best > 0 && needed_pace(transfer, bytes_in_flight_, now) > margin * best &&
         !TOWLINE_WITHOUT(passing_late_transfers);
}

// `must_yield` is empty for a chunk that was not answered.
void ChunkQueue::settle(const Chunk& flown, std::list<Chunk> next, std::optional<bool> must_yield) {
  const std::uint64_t bytes = flown.range.length;
  const std::lock_guard lock(mutex_);
  const Time now = Clock::now();
  again_.splice(again_.end(), next);
  --chunks_in_flight_;
  const std::uint64_t in_flight = std::exchange(bytes_in_flight_, bytes_in_flight_ - bytes);
  intake_->bytes_in_flight -= bytes;
  if (!must_yield) return;
  is_told_to_yield_ = *must_yield;
  ++chunks_completed_;
  if (transport_ != Transport::kShm) intake_->right_of_way.count(bytes, now);
  // While the session yields, its pace says nothing of what it could do.
  if (bytes > 0 && !is_yielding_)
    window_.note(bytes, std::max(in_flight, flown.in_flight), now - flown.asked_at);
  if (meter_.count(bytes, now))
    best_pace_ = std::max(meter_.pace(), is_yielding_ ? best_pace_ : 0.9 * best_pace_);
}

// An endpoint that has chunks under way comes back by itself.
void ChunkQueue::wake_one() {
  for (std::shared_ptr<Endpoint> endpoint;; endpoint.reset()) {
    {
      const std::lock_guard lock(mutex_);
      if (idle_.empty() || !has_waiting()) return;
      endpoint = idle_.back().lock();
      idle_.pop_back();
    }
    if (endpoint && !endpoint->is_closed()) return endpoint->wake();
  }
}

}  // namespace towline
