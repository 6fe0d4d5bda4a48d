#include "copying.h"

#include "process.h"
#include "transport/lease_board.h"

namespace towline::sim {
namespace {

// A thread's place inside a gate, which it keeps from one event to the next.
struct Inside {
  Inside(std::shared_ptr<Copy> work, Gate& gate) : copy(std::move(work)), pass(gate) {}

  std::shared_ptr<Copy> copy;
  Gate::Pass pass;
};

}  // namespace

Copy::Copy(Plan plan, const Transfer::OnEnd& on_end)
    : plan_(std::move(plan)),
      transfer_(Layout::of_pieces({{1, plan_.destination.size}}),
                [&process = plan_.process, on_end](const Outcome& outcome) {
                  process.soon([on_end, outcome] { on_end(outcome); });
                }),
      stored_(plan_.destination.size) {}

void Copy::start() {
  const bool has_two_threads = plan_.pause == 0s && plan_.process.schedule().one_in(2);
  next();
  if (has_two_threads) next();
}

void Copy::land_inline() {
  if (!is_permitted()) throw Permit::lapsed();
  for (std::uint64_t page = 0; page < stored_.size(); ++page) {
    store(page, plan_.loan.offered.at(page), plan_.process.schedule().now());
  }
  conclude();
}

void Copy::next() {
  plan_.process.later(plan_.pause, [this, self = shared_from_this()] {
    const auto page = transfer_.claim(1);
    if (page) plan_.route == wire::Route::kLane ? fetch(*page) : land(*page, std::nullopt);
  });
}

void Copy::fetch(Range page) {
  Process& source = *plan_.end->far->process;
  const auto answer = [this, page, &source](std::optional<std::uint64_t> value) {
    source.network().carry(*plan_.end->far, [this, self = shared_from_this(), page, value] {
      value ? land(page, value) : transfer_.end(lease_ended());
    });
  };
  source.network().carry(*plan_.end, [this, self = shared_from_this(), page, answer, &source] {
    const auto inside = std::make_shared<Inside>(self, plan_.loan.gate);
    if (!inside->pass) return answer(std::nullopt);
    source.later(source.dwell(), [this, inside, page, answer] {
      const Loan& loan = plan_.loan;
      require(!loan.is_over && !loan.source.buffer->is_reused,
              "promise 1: no thread reads a source that is free");
      loan.on_failure ? loan.on_failure() : answer(loan.source[page.offset]);
    });
  });
}

// Lent pages are read as they are at that moment, whatever their source has done since.
void Copy::land(Range page, std::optional<std::uint64_t> carried) {
  if (!is_permitted()) return transfer_.end(Permit::lapsed());
  const auto inside = std::make_shared<Inside>(shared_from_this(), transfer_.gate());
  if (!inside->pass) return;
  Process& process = plan_.process;
  process.later(process.dwell(), [this, inside, page, carried, entered = process.schedule().now()] {
    store(page.offset, carried.value_or(plan_.loan.source[page.offset]), entered);
    if (!transfer_.landed(page)) return next();
    if (!carried && plan_.loan.gate.is_closed()) return transfer_.end(lease_ended());
    conclude();
    transfer_.end(std::nullopt);
  });
}

bool Copy::is_permitted() const { return !plan_.needs_permit || plan_.process.clock() < plan_.end->permit; }

void Copy::store(std::uint64_t page, std::uint64_t value, Time entered) {
  require(!is_over_ && !plan_.destination.buffer->is_reused,
          "promise 1: no byte lands after the final status");
  if (plan_.loan.write && plan_.loan.write->has_ended) {
    // The one gap of raw regions: a thread that stalls between the permit's check and its copy.
    Schedule& schedule = plan_.process.schedule();
    require(schedule.now() - entered > 99ms, "promise 1: no byte of a write lands after the writer's status");
    schedule.saw("a stalled chunk of a write landed late");
  }
  plan_.destination[page] = stored_[page] = value;
}

void Copy::conclude() {
  require(stored_ == plan_.loan.offered, "promise 2: a confirmed copy has the bytes that were lent");
  if (plan_.loan.write) plan_.loan.write->has_landed = true;
}

}  // namespace towline::sim
