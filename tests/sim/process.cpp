#include "process.h"

#include <bit>

#include "memory.h"

namespace towline::sim {
namespace {

constexpr Duration kLongestDwell = 2ms;
// A guarded copy sets a timer of the kernel for its deadline. No machine has been up for so long that it
// fires.
constexpr Duration kEarliestClock = std::chrono::years(100);
constexpr Duration kClockSpread = 100h;

// The clock of the process that is running.
constinit Time shown_time{kEarliestClock};  // NOLINT(bugprone-throwing-static-initialization)

// To make a pool takes as long as a run, so one that nobody holds serves again. Only admission knows the
// size.
std::shared_ptr<Pool> blank_pool() {
  constexpr std::uint64_t kLargestPool = 16 * kPage;
  static std::vector<std::shared_ptr<Pool>> pools;
  auto pool = std::ranges::find(pools, 1, &std::shared_ptr<Pool>::use_count);
  if (pool == pools.end()) pool = pools.insert(pool, std::make_shared<Pool>(Options{.pool = kLargestPool}));
  Span{(*pool)->data(), kLargestPool / kPage}.fill(kBlank);
  return *pool;
}

std::uint64_t bits_of(const Slot& slot) {
  std::uint64_t bits = 0;
  for (const Range extent : slot.extents())
    bits |= ((std::uint64_t{1} << extent.length / kPage) - 1) << extent.offset / kPage;
  return bits;
}

}  // namespace

Process::Running::Running(const Process& process) : outer_(std::exchange(shown_time, process.clock())) {}
Process::Running::~Running() { shown_time = outer_; }

// NTP slews a clock by at most 500 parts in a million.
Process::Process(Schedule& schedule, Network& network, Host& host, std::uint64_t incarnation)
    : Executor(host.options, blank_pool()),
      schedule_(schedule),
      network_(network),
      host_(host),
      incarnation_(incarnation),
      clock_offset_(kEarliestClock + schedule.any_scale(kClockSpread)),
      clock_drift_((static_cast<double>(schedule.below(3)) - 1) * 499e-6),
      links_(*this) {
  constexpr auto kSmall =
      std::to_array<std::uint64_t>({0, kWord, 2 * kWord, kPage, kPage, wire::kMaxInlineBytes});
  set_backend(&links_);
  state().small_bytes = schedule.pick(kSmall);
  if (schedule.one_in(5)) state().steps_per_turn = 1 + schedule.below(4);
  if (options_.ranks_later)
    later(schedule.any_scale(500ms), [this] { turn([this] { links_.name_ranks(); }); });
}

Time Process::clock() const {
  const Duration passed = schedule_.now().time_since_epoch();
  return Time(clock_offset_ + passed + std::chrono::duration_cast<Duration>(passed * clock_drift_));
}

// What an event holds may take a turn when it goes, and so goes on this process's clock.
void Process::later(Duration delay, std::function<void()> event) {
  if (!is_alive_) return;
  schedule_.after(delay, [this, event = std::move(event)]() mutable {
    const Running running(*this);
    if (is_frozen()) return later(thaws_at_ - schedule_.now() + schedule_.up_to(200us), std::move(event));
    if (is_alive_) event();
    event = nullptr;
  });
}

Duration Process::dwell() {
  if (next_stall_ == 0s) return schedule_.any_scale(kLongestDwell);
  const Duration stall = std::exchange(next_stall_, 0s);
  stalled_until_ = std::max(stalled_until_, schedule_.now() + stall);
  host_.trouble(stalled_until_);
  return stall;
}

Executor::StreamWait Process::stream_wait_of(const Call& call, bool is_limited) {
  if (!stream_work) return nullptr;
  StreamWork work = std::exchange(stream_work, std::nullopt).value();
  Outcome outcome;
  if (schedule_.one_in(10)) outcome = Error(Code::kUnavailable, "the work on the stream has failed");
  if (is_limited && call.op->waits() && call.op->timeout < work.takes) {
    work.takes = call.op->timeout;
    outcome = Error(Code::kTimeout, "the work on the stream has not finished");
  }
  return [this, work, outcome](const std::function<void(const Outcome&)>& then) {
    auto interest = std::make_shared<char>();
    later(work.takes, [=, weak = std::weak_ptr(interest)] {
      if (weak.expired()) return;
      if (!outcome) work.at_its_end();
      then(outcome);
    });
    return interest;
  };
}

void Process::on_settled() {
  if (!is_alive_) return;
  for (const auto& observer : observers) observer();
  check_pool();
  if (!state().has_sweeps()) check_lost_sessions();
  if (state().budget == 0 && (state().has_sweeps() || state().deliveries.has_marked()))
    schedule_.saw("work spilled into a later turn");
  links_.check_silences();
  arm_timer();
}

void Process::arm_timer() {
  const Time deadline = engine().next_deadline();
  if (deadline >= timer_) return;
  timer_ = deadline;
  const Duration left = std::max(deadline - clock(), Duration::zero());
  later(std::chrono::duration_cast<Duration>(left / (1 + clock_drift_)) + 1us + schedule_.up_to(20us),
        [this, deadline] {
          if (timer_ != deadline) return;
          timer_ = kNever;
          turn([this] { engine().tick(); });
        });
}

void Process::freeze(Duration span) {
  if (!is_frozen()) std::tie(thawed_before_, froze_at_) = std::pair(thaws_at_, schedule_.now());
  thaws_at_ = std::max(thaws_at_, schedule_.now() + span);
  host_.trouble(thaws_at_ + 1ms);
}

void Process::kill(bool silent) {
  if (!std::exchange(is_alive_, false)) return;
  links_.close_all(silent);
  host_.process = nullptr;
  host_.trouble(schedule_.now());
}

void Process::close(Duration patience) {
  if (std::exchange(is_closing_, true)) return;
  host_.trouble(schedule_.now());
  turn([this] { engine().drain(); });
  when_idle(schedule_.now() + patience, [this] {
    turn([this] { engine().abort(); });
    when_idle(kNever, [this] {
      turn([this] { engine().abort(); });
      const auto is_fenced = [](const protocol::Operation& op) {
        return op.stage != protocol::Stage::kUnfenced;
      };
      require(state().ops.ids(is_fenced).empty(), "a closed node holds nothing but what is unfenced");
      schedule_.saw("a node closed");
      kill(false);
    });
  });
}

void Process::when_idle(Time deadline, const std::function<void()>& then) {
  host_.trouble(schedule_.now() + 20ms);
  if (engine().is_idle() || schedule_.now() >= deadline) return then();
  later(10ms, [this, deadline, then] { when_idle(deadline, then); });
}

// Its writes end when their permits have lapsed.
void Process::bury() {
  turn([this] { engine().abort(); });
  clock_offset_ += 2 * kClockSpread;
  turn([this] {
    engine().abort();
    engine().tick();
  });
  require(state().ops.size() + state().leases.all.size() == 0 &&
              state().items.all(protocol::Item::Kind::kPooled).empty(),
          "a node without threads can let go of all that it has");
}

// The one operation that stays is its caller's watch.
bool Process::is_at_rest() {
  using Kind = protocol::Item::Kind;
  if (state().ops.size() > 1 || state().leases.all.size() > 0 || state().deliveries.size() > 0 ||
      pages_[0] != 0)
    return false;
  Stats stats;
  engine().report(stats);
  return engine().is_idle() && !state().has_sweeps() &&
         state().deliveries.senders.size() + state().deliveries.relays.size() == 0 &&
         state().leases.keys.empty() && state().items.all(Kind::kTensors).empty() &&
         state().items.all(Kind::kExposed).empty() &&
         stats.pool_bytes_used + stats.pool_waiters + stats.offers + stats.leases + stats.waiting_readers +
                 stats.gets + stats.pushes + stats.takes ==
             0;
}

// Of several freezes during one silence, only the first is an excuse.
void Process::check_verdict(Duration silence) const {
  const Duration timeout = to_duration(options_.peer_timeout, "");
  require(silence >= timeout, "promise 4: a peer is not dropped before peer_timeout");
  const bool has_excuse =
      thaws_at_ - froze_at_ > timeout / 2 && schedule_.now() - silence > thawed_before_ + 10ms;
  require(!has_excuse || schedule_.now() - thaws_at_ > 100ms,
          "promise 4: a node that was frozen listens before it judges");
}

void Process::check_pool() {
  std::array<std::uint64_t, 2> pages{};
  for (const protocol::Item& item : state().items.all(protocol::Item::Kind::kPooled)) {
    const std::uint64_t bits = bits_of(item.slot);
    require(bits >> options_.pool / kPage == 0 && ((pages[0] | pages[1]) & bits) == 0,
            "promise 1: pool memory that is in use is not handed out");
    if (item.slot.is_scattered() && ((pages_[0] | pages_[1]) & bits) == 0)
      schedule_.saw("a slot had several extents");
    pages.at(item.holders > 0 ? 0 : 1) |= bits;
  }
  if (std::exchange(pages_, pages) == pages) return;
  Stats stats;
  engine().report(stats);
  // The room of a put that replaces an offer is counted before its item has it.
  const auto has_an_heir = [](const protocol::Operation& op) {
    return op.outcome && op.outcome->reason() == Reason::kReplaced;
  };
  const std::uint64_t used = std::popcount(pages[0]) * kPage;
  const bool may_count_more = state().budget == 0 || !state().ops.ids(has_an_heir).empty();
  require((stats.pool_bytes_used == used || (stats.pool_bytes_used > used && may_count_more)) &&
              stats.cache_bytes == std::popcount(pages[1]) * kPage,
          "the pool counts what is in use, and no more");
  require(stats.pool_largest_gap <= stats.pool_bytes - stats.pool_bytes_used &&
              stats.cache_bytes >= stats.cache_items * kPage &&
              stats.cache_bytes <= stats.cache_items * kMostPages * kPage,
          "the pool's accounts add up");
  require(stats.sessions == links_.count() &&
              stats.leases + stats.waiting_readers <= state().leases.all.size() &&
              stats.offers + stats.pushes + stats.gets + stats.takes <= state().ops.size(),
          "sessions, leases and operations are counted");
}

void Process::check_lost_sessions() {
  if (!links_.take_loss()) return;
  const auto reads_from_nobody = [this](const protocol::Operation& op) {
    return op.role == protocol::Role::kPull && !op.is_ending() && op.session != 0 &&
           !engine().is_open(op.session);
  };
  const auto is_lent_to_nobody = [this](const protocol::Lease& lease) {
    return lease.stage != protocol::Lease::Stage::kRevoked && !engine().is_open(lease.name.session);
  };
  require(state().ops.ids(reads_from_nobody).empty(), "promise 5: a read ends with its session");
  require(state().leases.all.ids(is_lent_to_nobody).empty(), "promise 4: a lost peer keeps no lease");
}

}  // namespace towline::sim

// In the place of the C++ runtime's, for the library too.
std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
  return towline::sim::shown_time;
}
