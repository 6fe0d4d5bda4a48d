#include "copying.h"

#include "memory.h"
#include "memory/copy.h"
#include "process.h"

namespace towline::sim {
namespace {

Error loan_ended() { return {Code::kExpired, "the source ended the lease during the read"}; }

// Runs `work` after a stay inside the gate, and then `then` outside it. False if the gate is closed.
bool pass_through(Process& process, Gate& gate, std::function<void()> work,
                  std::function<void(const Outcome&)> then) {
  // The pass comes last, so that it goes before what keeps its gate.
  struct Visit {
    std::function<void()> work;
    std::function<void(const Outcome&)> then;
    std::unique_ptr<Gate::Pass> pass;
  };
  const auto visit =
      std::make_shared<Visit>(Visit{std::move(work), std::move(then), std::make_unique<Gate::Pass>(gate)});
  if (!*visit->pass) return false;
  process.later(process.dwell(), [&process, visit] {
    const Outcome problem = attempt(visit->work);
    visit->pass.reset();
    process.soon([visit, problem] { visit->then(problem); });
  });
  return true;
}

// A thread is about to touch the transfer's memory.
void check_in_use(Process& process, const std::shared_ptr<Transfer>& transfer) {
  protocol::State& state = process.state();
  const auto is_its_op = [&](const protocol::Operation& op) {
    if (op.transfer != transfer && op.summing != transfer) return false;
    if (op.stage == protocol::Stage::kUnfenced) process.schedule().saw("a thread outlasted its fence");
    if (op.summing == transfer && op.verb == protocol::Verb::kCompare)
      process.schedule().saw("a repeat was summed");
    if (op.verb == protocol::Verb::kSample) process.schedule().saw("a rank sampled its sender");
    if (op.summing == transfer && op.pull.checksum != 0) process.schedule().saw("a checksum was compared");
    return true;
  };
  const auto is_its_lease = [&](const protocol::Lease& lease) { return lease.summing == transfer; };
  require(!state.ops.ids(is_its_op).empty() || !state.leases.all.ids(is_its_lease).empty(),
          "promise 1: no thread touches the memory of an operation that has ended");
}

// Reads one unit at a time: over a data connection, or from the source's own pages.
class Reader : public std::enable_shared_from_this<Reader> {
 public:
  Reader(End& end, wire::Route route, std::shared_ptr<Loan> loan, std::shared_ptr<Transfer> transfer,
         Duration pause)
      : end_(end),
        process_(*end.process),
        source_(*end.far->process),
        route_(route),
        loan_(std::move(loan)),
        transfer_(std::move(transfer)),
        pause_(pause) {}

  // Sets one thread to work, until nothing is left to claim.
  void next() {
    process_.later(pause_, [this, self = shared_from_this()] {
      const auto chunk = transfer_->claim(transfer_->destination().size() < kPage ? kWord : kPage);
      if (!chunk) return;
      if (route_ == wire::Route::kFetched) return ask(*chunk);
      transfer_->note_route(route_ == wire::Route::kMapped ? Route::kMapped : Route::kAttach);
      if (route_ == wire::Route::kAttach && !loan_->is_spared && process_.schedule().one_in(20))
        return transfer_->end(Error(Code::kUnavailable, "the kernel refuses to attach"));
      land(*chunk, std::nullopt);
    });
  }

 private:
  void ask(Range chunk) {
    transfer_->note_route(Route::kStream);
    process_.network().carry(end_, [this, self = shared_from_this(), chunk] { serve(chunk); });
  }

  // At the source.
  void serve(Range chunk) {
    const auto bytes = std::make_shared<std::optional<std::string>>();
    const auto read = [this, chunk, bytes] {
      const auto is_its_lease = [&](const protocol::Lease& lease) { return lease.memory == loan_->memory; };
      require(!source_.state().leases.all.ids(is_its_lease).empty(),
              "promise 1: no thread reads a source that is free");
      if (!loan_->is_spared && source_.schedule().one_in(100)) fail(Code::kUnavailable, "the GPU has failed");
      *bytes = read_source(chunk);
    };
    const auto answer = [this, self = shared_from_this(), chunk, bytes](const Outcome& problem) {
      if (problem) return loan_->memory->on_failure(*problem);
      source_.network().carry(*end_.far, [this, self, chunk, bytes] {
        *bytes ? land(chunk, *bytes) : transfer_->end(loan_ended());
      });
    };
    if (!loan_->is_open || !pass_through(source_, loan_->memory->gate, read, answer)) answer(std::nullopt);
  }

  // Lent pages are read as they are at that moment, whatever their source has done since.
  std::string read_source(Range chunk) const {
    const LeasedMemory& memory = *loan_->memory;
    std::string bytes(chunk.length, '\0');
    gather(memory.layout, chunk, bytes.data());
    if (!loan_->is_open || !source_.is_alive()) return bytes;
    const std::uint64_t version = version_in(Span{bytes.data(), 1}[0]);
    require(chunk.end() <= memory.ready && version != kUnwritten,
            "promise 2: no byte is read before it is written");
    const bool grows = memory.ready < memory.layout.size();
    require((version != kFree && version != kChanged) || (grows && loan_->is_relayed),
            "promise 2: a source that is free is lent no more");
    if (grows)
      source_.schedule().saw(loan_->is_relayed ? "a push was passed on while it landed"
                                               : "an item was read while it grew");
    return bytes;
  }

  // Without `carried`, the bytes come from lent pages.
  void land(Range chunk, const std::optional<std::string>& carried) {
    const auto store = [this, chunk, carried] {
      check_in_use(process_, transfer_);
      const std::string bytes = carried ? *carried : read_source(chunk);
      scatter(bytes.data(), transfer_->destination(), chunk, transfer_->gate().deadline());
    };
    pass_through(process_, transfer_->gate(), store,
                 [this, self = shared_from_this(), chunk](const Outcome& problem) {
                   if (problem) return transfer_->end(problem);
                   if (transfer_->landed(chunk)) return transfer_->end(confirm());
                   transfer_->tell_progress(chunk);
                   next();
                 });
  }

  // A pool outlasts its process for those who have mapped it.
  Outcome confirm() const {
    if (route_ == wire::Route::kFetched) return std::nullopt;
    if (route_ == wire::Route::kAttach && !source_.is_alive())
      return Error(Code::kPeerLost, "the source has exited");
    if (!loan_->is_open) return loan_ended();
    require(
        transfer_->gate().is_closed() || packed(transfer_->destination()) == packed(loan_->memory->layout),
        "promise 2: a confirmed copy has the bytes that were lent");
    return std::nullopt;
  }

  End& end_;
  Process& process_;
  Process& source_;
  const wire::Route route_;
  const std::shared_ptr<Loan> loan_;
  const std::shared_ptr<Transfer> transfer_;
  const Duration pause_;
};

}  // namespace

// A job of this size has one chunk. The real step takes no time, so a cancel can only come before it.
void run_job(Process& process, const std::shared_ptr<const CopyJob>& job) {
  process.soon([&process, job] {
    if (process.schedule().one_in(4)) return void(job->step());
    const auto chunk = job->transfer->claim(job->chunk_bytes());
    if (!chunk) return;
    const auto work = [&process, job, chunk] {
      check_in_use(process, job->transfer);
      job->copy(job->transfer->destination(), *chunk);
    };
    pass_through(process, job->transfer->gate(), work,
                 [job](const Outcome& problem) { job->transfer->end(problem); });
  });
}

void read_loan(End& end, wire::Route route, const std::shared_ptr<Loan>& loan,
               const std::shared_ptr<Transfer>& transfer, Duration pause) {
  const auto reader = std::make_shared<Reader>(end, route, loan, transfer, pause);
  reader->next();
  if (pause == 0s && end.process->schedule().one_in(2)) reader->next();
}

}  // namespace towline::sim
