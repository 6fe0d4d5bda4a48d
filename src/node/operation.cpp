#include "node/operation.h"

#include <thread>

#include "base/safeguard.h"
#include "memory/copy.h"
#include "node/runtime.h"

namespace towline {
namespace {

// About one round trip. An answer that comes within it needs no wake-up, which costs as much again.
constexpr Duration kSpin = std::chrono::microseconds(150);

// A copy of what has landed in `out`. It lies outside the pool, which may have no room.
std::vector<Tensor> set_aside(const Manifest& manifest, const std::vector<Tensor>& out) {
  constexpr std::align_val_t kAlignment{256};
  const std::shared_ptr<void> memory(::operator new(manifest.placed_bytes(), kAlignment),
                                     [](void* block) { ::operator delete(block, kAlignment); });
  std::vector<Tensor> copies = manifest.place(static_cast<char*>(memory.get()), kHost, memory);
  std::vector<Tensor> ordered;
  for (const std::size_t index : manifest.match(Manifest::of(out, {}))) ordered.push_back(out[index]);
  const Layout source = Layout::of(ordered);
  if (source.size() > 0) copy(source, Layout::of(copies), {0, source.size()});
  return copies;
}

}  // namespace

Op Operation::handle(const std::shared_ptr<Operation>& operation) {
  return Op({operation.get(), [operation](Operation* /*same*/) {
               if (operation->generation_ != fork_generation()) return;
               Result dropped;
               const std::lock_guard lock(operation->mutex_);
               operation->abandoned_ = true;
               std::swap(dropped, operation->result_);
             }});
}

bool Operation::lend_waiter(std::shared_ptr<const CopyJob> job) {
  const std::lock_guard lock(mutex_);
  if (waiters_ == 0) return false;
  job_ = std::move(job);
  has_job_ = true;
  changed_.notify_all();
  return true;
}

void Operation::finish(Outcome outcome, Result result) {
  std::unique_lock lock(mutex_);
  if (!keeps_tensors_ && waiters_ == 0) {
    lock.unlock();  // An owner may run the caller's code.
    result.item.tensors.clear();
    lock.lock();
  }
  outcome_ = std::move(outcome);
  if (!abandoned_) std::swap(result_, result);
  done_ = true;
  job_.reset();
  const auto callbacks = std::move(callbacks_);
  lock.unlock();
  changed_.notify_all();
  for (const auto& callback : callbacks) callback();
}

void Operation::disown_tensors() {
  std::vector<Tensor> dropped;
  const std::lock_guard lock(mutex_);
  keeps_tensors_ = false;
  std::swap(dropped, result_.item.tensors);
}

bool Operation::wait(Time deadline, const Interrupt& interrupt) {
  for (bool first = true; !done_; first = false) {
    wait_slice(interrupt ? std::min(deadline, Clock::now() + kInterruptPeriod) : deadline, first);
    if (!done_ && (Clock::now() >= deadline || (interrupt && interrupt()))) return false;
  }
  return true;
}

void Operation::wait_slice(Time deadline, bool spin) {
  std::unique_lock lock(mutex_);
  ++waiters_;
  while (!done_ && (job_ || Clock::now() < deadline)) {
    if (job_ || spin) {
      const auto job = std::move(job_);
      has_job_ = false;
      lock.unlock();
      if (job) help(job, deadline);
      spin_until(deadline);
      spin = false;
      lock.lock();
    } else {
      changed_.wait_until(lock, deadline);
    }
  }
  --waiters_;
}

void Operation::spin_until(Time deadline) {
  const auto runtime = runtime_.lock();
  if (runtime && !done_)
    runtime->attend(std::min(deadline - Clock::now(), kSpin), [this] { return done_ || has_job_; });
}

void Operation::help(const std::shared_ptr<const CopyJob>& job, Time deadline) {
  while (Clock::now() < deadline) {
    if (!job->step()) return;
  }
  const auto runtime = runtime_.lock();
  if (const Outcome problem =
          runtime ? attempt([&] { runtime->copiers().submit(job, false); }) : std::nullopt) {
    job->transfer->end(problem);
  }
}

Item Operation::result() {
  const std::lock_guard lock(mutex_);
  if (outcome_) throw Error(*outcome_);
  return result_.item;
}

Result Operation::details() {
  check_process();
  const std::lock_guard lock(mutex_);
  if (!done_) fail(Code::kPending, "the operation has not ended");
  return {{}, result_.ranks, result_.number};
}

void Operation::start_cancel() {
  const auto runtime = runtime_.lock();
  if (runtime && !done_) runtime->cancel(id_);
}

bool Operation::cancel() {
  start_cancel();
  wait(kNever, {});
  const std::lock_guard lock(mutex_);
  return outcome_ && outcome_->code() == Code::kCancelled;
}

void Operation::give_back(const std::optional<std::vector<Tensor>>& out) {
  Result result;
  {
    const std::lock_guard lock(mutex_);
    if (!done_ || outcome_ || !result_.receipt || TOWLINE_WITHOUT(keeping_given_up_items)) return;
    std::swap(result, result_);
    outcome_ = make_error(Code::kCancelled, "the call for ", quote(result.receipt->tag.key),
                          " was given up, and its item stays for the next");
  }
  if (result.receipt->is_for_anybody) return;
  if (result.is_in_out) {
    result.item.tensors = set_aside(*result.receipt->manifest, out ? *out : result.item.tensors);
  }
  if (const auto runtime = runtime_.lock())
    runtime->give_back(std::move(result.receipt), std::move(result.item));
}

void Operation::on_done(std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (!done_) return callbacks_.push_back(std::move(callback));
  lock.unlock();
  callback();
}

void Operation::check_process() const {
  if (generation_ != fork_generation()) {
    fail(Code::kUnavailable, "the operation belongs to the parent of this forked process");
  }
}

}  // namespace towline
