// A process's time, turns and faults.
#include "process.h"

namespace towline::sim {

// NTP slews a clock by at most 500 parts in a million.
Process::Process(Schedule& schedule, Network& network, Host& host, std::deque<Loan>& loans,
                 std::uint64_t incarnation)
    : schedule_(schedule),
      network_(network),
      host_(host),
      loans_(loans),
      incarnation_(incarnation),
      clock_offset_(1s + schedule.any_scale(100h)),
      clock_drift_((static_cast<double>(schedule.below(3)) - 1) * 499e-6),
      has_named_ranks_(!host.options.ranks_later),
      engine_(host.options),
      pool_(Span::of(Pages(host.options.pool / kPage))) {}

Time Process::clock() const {
  const Duration passed = schedule_.now().time_since_epoch();
  return Time(clock_offset_ + passed + std::chrono::duration_cast<Duration>(passed * clock_drift_));
}

void Process::later(Duration delay, std::function<void()> event) {
  if (!is_alive_) return;
  schedule_.after(delay, [this, event = std::move(event)]() mutable {
    if (!is_alive_) return;
    is_frozen() ? later(thaws_at_ - schedule_.now() + schedule_.up_to(200us), std::move(event)) : event();
  });
}

Duration Process::dwell() {
  if (next_stall_ == 0s) return schedule_.any_scale(kLongestDwell);
  const Duration stall = std::exchange(next_stall_, 0s);
  stalled_until_ = std::max(stalled_until_, schedule_.now() + stall);
  host_.trouble(stalled_until_);
  return stall;
}

void Process::turn(const std::function<void()>& event) {
  if (!is_alive_) return;
  engine_.set_time(clock());
  event();
  settle();
  check_sessions();
  check_accounts();
  arm_timer();
}

void Process::settle() {
  for (bool has_freed = true; has_freed;) {
    while (auto action = engine_.next_action()) std::visit([this](auto& which) { perform(which); }, *action);
    const auto unused = std::ranges::find(slots_, 1, &std::shared_ptr<Room>::use_count);
    has_freed = unused != slots_.end();
    if (!has_freed) continue;
    (*unused)->parcel != 0 ? engine_.let_go((*unused)->parcel) : engine_.free_slot((*unused)->slot);
    slots_.erase(unused);
  }
}

void Process::arm_timer() {
  const Time deadline = engine_.next_deadline();
  if (deadline >= timer_) return;
  timer_ = deadline;
  const Duration left = std::max(deadline - clock(), Duration::zero());
  later(std::chrono::duration_cast<Duration>(left / (1 + clock_drift_)) + 1us, [this, deadline] {
    if (timer_ != deadline) return;
    timer_ = kNever;
    turn([this] { engine_.tick(); });
  });
}

OpId Process::begin(Entry entry, const std::function<void(OpId)>& announce) {
  const OpId op = engine_.new_id();
  turn([&] {
    schedule_.trace(host_.address(), " begins ", entry.verb, ' ', op);
    if (const Outcome problem = attempt([&] { announce(op); })) {
      require(!std::string_view(problem->what()).starts_with("out of resources"), problem->what());
      if (entry.on_finish) entry.on_finish(problem, entry);
      entry = {};
      return;
    }
    later(entry.allowed + entry.allowed / 1000, [this, op] { expect_end(op); });
    entry.waits = entry.memory.buffer && !entry.is_spared && schedule_.one_in(12);
    if (entry.waits) {
      later(schedule_.any_scale(300ms), [this, op] {
        if (!entries_.contains(op)) return;
        turn([&] {
          entries_.at(op).waits = false;
          for (const auto& action : std::exchange(entries_.at(op).held, {})) action();
        });
      });
    }
    entries_.emplace(op, std::move(entry));
  });
  return op;
}

std::vector<OpId> Process::operations() const {
  std::vector<OpId> found;
  for (const auto& [op, entry] : entries_) {
    if (entry.on_finish && !entry.is_spared && entry.verb != "unregister") found.push_back(op);
  }
  return found;
}

void Process::freeze(Duration span) {
  if (!is_frozen()) std::tie(thawed_before_, froze_at_) = std::pair(thaws_at_, schedule_.now());
  thaws_at_ = std::max(thaws_at_, schedule_.now() + span);
  host_.trouble(thaws_at_ + 1ms);
}

void Process::kill(bool silent) {
  if (!std::exchange(is_alive_, false)) return;
  for (const auto& [session, end] : sessions_) network_.close(*end, silent);
  host_.process = nullptr;
  host_.trouble(schedule_.now());
}

void Process::close(Duration patience) {
  if (std::exchange(is_closing_, true)) return;
  host_.trouble(schedule_.now());
  turn([this] { engine_.drain(); });
  when_idle(schedule_.now() + patience, [this] {
    turn([this] { engine_.abort(); });
    when_idle(kNever, [this] {
      turn([this] { engine_.abort(); });
      for (const auto& [op, entry] : entries_) {
        require(entry.is_unfenced, "a closed node holds nothing but what is unfenced");
      }
      schedule_.saw("a node closed");
      kill(false);
    });
  });
}

void Process::when_idle(Time deadline, const std::function<void()>& then) {
  host_.trouble(schedule_.now() + 20ms);
  if (engine_.is_idle() || schedule_.now() >= deadline) return then();
  later(10ms, [this, deadline, then] { when_idle(deadline, then); });
}

}  // namespace towline::sim
