#include "node/completion.h"

#include "base/safeguard.h"
#include "memory/copy.h"
#include "node/executor.h"

namespace towline {
namespace {

// About one round trip. An answer that comes within it needs no wake-up, which costs as much again.
constexpr Duration kSpin = std::chrono::microseconds(150);

// A copy of what has landed in `out`. It lies outside the pool, which may have no room.
std::vector<Tensor> set_aside(const Manifest& manifest, const std::vector<Tensor>& out) {
  std::vector<Tensor> copies = manifest.allocate();
  std::vector<Tensor> ordered;
  for (const std::size_t index : manifest.match(Manifest::of(out, {}))) ordered.push_back(out[index]);
  const Layout source = Layout::of(ordered);
  if (source.size() > 0) copy(source, Layout::of(copies), {0, source.size()});
  return copies;
}

}  // namespace

Op Completion::handle(const std::shared_ptr<Completion>& completion) {
  return Op({completion.get(), [completion](Completion* /*same*/) {
               if (completion->generation_ != fork_generation()) return;
               std::unique_ptr<protocol::Operation> dropped;
               const std::lock_guard lock(completion->mutex_);
               completion->is_abandoned_ = true;
               dropped = std::move(completion->record_);
             }});
}

bool Completion::lend_waiter(std::shared_ptr<const CopyJob> job) {
  const std::lock_guard lock(mutex_);
  if (waiters_ == 0) return false;
  job_ = std::move(job);
  has_job_ = true;
  changed_.notify_all();
  return true;
}

void Completion::set_staged(bool is_copied) {
  std::unique_lock lock(mutex_);
  is_past_staging_ = true;
  is_copied_ = is_copied_ || is_copied;
  if (sleepers_ > 0) changed_.notify_all();
  const auto copied = is_copied ? std::move(copied_) : nullptr;
  lock.unlock();
  if (copied) copied->finish(std::nullopt, nullptr);
}

void Completion::precede(std::shared_ptr<Completion> parent) {
  const std::lock_guard lock(parent->mutex_);
  ++parent->ending_children_;
  parent_ = std::move(parent);
}

void Completion::on_child_finished() {
  std::unique_lock lock(mutex_);
  if (--ending_children_ > 0 || !kept_back_) return;
  auto status = std::move(*kept_back_);
  kept_back_.reset();
  lock.unlock();
  finish(std::move(status.first), std::move(status.second));
}

void Completion::finish(Outcome outcome, std::unique_ptr<protocol::Operation> record) {
  std::unique_lock lock(mutex_);
  if (ending_children_ > 0) return void(kept_back_.emplace(std::move(outcome), std::move(record)));
  if (record && !keeps_tensors_ && waiters_ == 0) {
    lock.unlock();  // An owner may run the caller's code.
    record->result.tensors.clear();
    lock.lock();
  }
  outcome_ = std::move(outcome);
  is_copied_ = is_copied_ || (record && record->offer.is_staged);
  const auto copied = std::move(copied_);
  Outcome of_copy = copied && !is_copied_ ? outcome_ : std::nullopt;
  if (!is_abandoned_) record_ = std::move(record);
  done_.store(true, std::memory_order_release);
  is_past_staging_.store(true, std::memory_order_release);
  const auto job = std::move(job_);
  const auto callbacks = std::move(callbacks_);
  const bool wakes = sleepers_ > 0;
  lock.unlock();
  if (wakes) changed_.notify_all();
  record.reset();
  if (const auto parent = std::move(parent_)) parent->on_child_finished();
  if (copied) copied->finish(std::move(of_copy), nullptr);
  for (const auto& callback : callbacks) {
    const ReserveScope callers_code(false);
    callback();
  }
}

// An interrupt may run for long, so no copy is left to this thread meanwhile.
bool Completion::wait_for(const std::atomic<bool>& flag, Time deadline, const Interrupt& interrupt,
                          bool is_counted) {
  for (bool is_first = true; !flag || is_counted; is_first = false) {
    if (!std::exchange(is_counted, false)) {
      const std::lock_guard lock(mutex_);
      ++waiters_;
    }
    {
      const ReserveScope reserve;
      stop_waiting(pass_time(flag, interrupt ? std::min(deadline, Clock::now() + kInterruptPeriod) : deadline,
                             is_first));
    }
    if (!flag && (Clock::now() >= deadline || (interrupt && interrupt()))) return false;
  }
  return true;
}

std::shared_ptr<const CopyJob> Completion::pass_time(const std::atomic<bool>& flag, Time until,
                                                     bool may_spin) {
  std::shared_ptr<const CopyJob> job;
  while (!flag) {
    const Duration left = until - Clock::now();
    if (left <= Duration::zero()) break;
    if (job) {
      if (!job->step()) job.reset();
      may_spin = true;
    } else if (!has_job_ && std::exchange(may_spin, false)) {
      if (const auto executor = executor_.lock())
        attempt([&] { executor->attend(std::min(left, kSpin), flag, has_job_); });
    } else {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      changed_.wait_until(lock, until, [&] { return flag || has_job_; });
      --sleepers_;
      job = std::move(job_);
      has_job_ = false;
    }
  }
  return job;
}

// The share of a copy that was left to this thread goes to another.
void Completion::stop_waiting(std::shared_ptr<const CopyJob> job) {
  {
    const std::lock_guard lock(mutex_);
    if (--waiters_ == 0 && job_) job = std::move(job_);
  }
  if (const auto executor = job && job->transfer->unclaimed() > 0 ? executor_.lock() : nullptr)
    executor->hand_on(job);
}

void Completion::wait_or_cancel(const std::atomic<bool>& flag, const Interrupt& interrupt, bool is_counted) {
  try {
    if (!wait_for(flag, kNever, interrupt, is_counted)) cancel();
  } catch (...) {
    // The interrupt has thrown, and the caller will have no handle.
    if (!TOWLINE_WITHOUT(cancel_on_throwing_interrupt)) cancel();
    give_back();
    throw;
  }
}

Item Completion::await(const Interrupt& interrupt) {
  wait_or_cancel(done_, interrupt, false);
  return result();
}

void Completion::await_staging(const Interrupt& interrupt) {
  wait_or_cancel(is_past_staging_, interrupt, true);
  std::unique_lock lock(mutex_);
  if (outcome_ && !is_copied_ && outcome_->reason() != Reason::kReplaced) raise(lock);
}

// A stream goes on after a write has failed only if its writer knows of that.
void Completion::raise(std::unique_lock<std::mutex>& lock) {
  const Error error = outcome_.value();  // NOLINT(bugprone-unchecked-optional-access)
  const protocol::OpId stream = record_ && record_->verb == protocol::Verb::kAppend ? record_->parent : 0;
  lock.unlock();
  if (const auto executor = stream != 0 ? executor_.lock() : nullptr) executor->acknowledge(stream, id_);
  throw Error(error);
}

Item Completion::result(bool with_tensors) {
  std::unique_lock lock(mutex_);
  if (outcome_) raise(lock);
  if (!record_) return {};
  return with_tensors ? record_->result : Item{{}, record_->result.metadata};
}

std::unique_lock<std::mutex> Completion::lock_ended() {
  check_process();
  if (!done_) fail(Code::kPending, "the operation has not ended");
  return std::unique_lock(mutex_);
}

std::vector<RankResult> Completion::ranks() {
  const auto lock = lock_ended();
  return record_ ? record_->ranks : std::vector<RankResult>();
}

std::uint64_t Completion::number() {
  const auto lock = lock_ended();
  return record_ ? record_->number : 0;
}

// An operation that its executor no longer has is about to have its status.
std::vector<std::string> Completion::readers() {
  const auto executor = done_ ? nullptr : executor_.lock();
  if (auto so_far = executor ? executor->readers(id_) : std::nullopt) return std::move(*so_far);
  wait(kNever, {});
  const std::lock_guard lock(mutex_);
  return record_ ? record_->offer.readers_so_far() : std::vector<std::string>();
}

std::shared_ptr<Completion> Completion::copied() {
  const std::lock_guard lock(mutex_);
  if (copied_) return copied_;
  auto made = std::make_shared<Completion>(executor_, false);
  made->set_id(id_);
  if (!done_ && !is_copied_) return copied_ = made;
  made->finish(is_copied_ ? std::nullopt : outcome_, nullptr);
  return made;
}

void Completion::start_cancel() {
  if (const auto executor = done_ ? nullptr : executor_.lock()) executor->cancel(id_);
}

bool Completion::cancel() {
  start_cancel();
  wait(kNever, {});
  const std::lock_guard lock(mutex_);
  return outcome_ && outcome_->code() == Code::kCancelled;
}

void Completion::grow(std::uint64_t bytes) {
  if (const auto executor = executor_.lock()) executor->grow(id_, bytes);
}

void Completion::disown_tensors() {
  std::vector<Tensor> dropped;
  const std::lock_guard lock(mutex_);
  keeps_tensors_ = false;
  if (record_) std::swap(dropped, record_->result.tensors);
}

void Completion::give_back(const std::optional<std::vector<Tensor>>& out) {
  std::unique_ptr<protocol::Operation> record;
  {
    const std::lock_guard lock(mutex_);
    if (outcome_ || !record_ || !record_->receives() || TOWLINE_WITHOUT(keeping_given_up_items)) return;
    record = std::move(record_);
    outcome_ = make_error(Code::kCancelled, Reason::kByCaller, "the call for ", quote(record->tag.key),
                          " was given up, and its item stays for the next");
  }
  // An offer for anybody can be read again, and a copy would hide a later version of it.
  if (record->pull.is_for_anybody) return;
  std::vector<Tensor>& tensors = record->result.tensors;
  if (record->pull.is_into_out) tensors = set_aside(*record->pull.manifest, out ? *out : tensors);
  if (const auto executor = executor_.lock()) executor->give_back(*record);
}

void Completion::on_done(std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (!done_) return callbacks_.push_back(std::move(callback));
  lock.unlock();
  callback();
}

void Completion::check_process() const {
  if (generation_ != fork_generation()) {
    fail(Code::kUnavailable, "the operation belongs to the parent of this forked process");
  }
}

}  // namespace towline
