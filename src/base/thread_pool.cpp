#include "base/thread_pool.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/per_process.h"
#include "base/safeguard.h"

namespace towline {
namespace {

// A step that does not block takes about a hundredth of this.
constexpr Duration kStuckAfter = std::chrono::milliseconds(20);

// Releases may outlast their node, and so have a pool for the process.
struct Releases {
  Threads threads;
  std::shared_ptr<ThreadPool> pool =
      std::make_shared<ThreadPool>(threads, "towline-release", 2, Duration::zero());
  std::atomic<std::uint64_t> count = 0;
};

Releases& releases() { return per_process<Releases>(); }

}  // namespace

ThreadPool::ThreadPool(Threads& threads, const char* name, unsigned size, Duration linger)
    : threads_(threads), name_(name), size_(size), linger_(linger) {
  steps_.reserve(size + kSpareThreads);
}

void ThreadPool::submit(Task task) {
  const auto queued = std::make_shared<Queued>(Queued{std::move(task)});
  const std::uint64_t width = queued->task.width;
  const std::lock_guard lock(mutex_);
  if (is_stopped_) fail(Code::kCancelled, Reason::kNodeClosed, "the node was closed");
  const Entry entry{++last_number_, queued->task.bytes, queued};
  tasks_.add(entry);
  vacancies_ += width;
  if (const Outcome problem = attempt([this] { recruit(); }); problem && started_ == 0) {
    tasks_.remove(entry);
    vacancies_ -= width;
    throw Error(*problem);
  }
  for (std::uint64_t share = 0; share < width; ++share) wanted_.notify_one();
}

void ThreadPool::run(std::uint64_t owner, std::function<void()> work) {
  submit({owner, [work = std::move(work)]() mutable {
            std::exchange(work, nullptr)();
            return false;
          }});
}

void ThreadPool::stop() {
  const std::lock_guard lock(mutex_);
  is_stopped_ = true;
  wanted_.notify_all();
}

// While tasks wait, one thread more than those at work looks out for steps that are stuck.
void ThreadPool::recruit() {
  const std::uint64_t busy = steps_.size();
  const std::uint64_t most = std::clamp<std::uint64_t>(busy + 1, size_, size_ + kSpareThreads);
  for (; !is_stopped_ && started_ < std::min(busy + vacancies_, most); ++started_) {
    threads_.spawn(name_, [self = shared_from_this()] { self->work(); });
  }
}

ThreadPool::Entry* ThreadPool::next_task() {
  const bool is_spare = steps_.size() >= size_;
  if (is_spare) {
    const auto is_moving = [since = Clock::now() - kStuckAfter](Step step) { return step.began > since; };
    if (std::ranges::count_if(steps_, is_moving) >= size_ || TOWLINE_WITHOUT(spare_threads)) return nullptr;
  }
  return tasks_.next([&](const std::shared_ptr<Queued>& one) {
    return one->running < one->task.width &&
           !(is_spare && std::ranges::count(steps_, one->task.owner, &Step::owner) > 0);
  });
}

void ThreadPool::work() {
  std::unique_lock lock(mutex_);
  for (bool has_lingered = false;;) {
    if (const Entry* entry = vacancies_ > 0 ? next_task() : nullptr) {
      run_step(*entry, lock);
      has_lingered = false;
    } else if (vacancies_ > 0) {
      wanted_.wait_for(lock, kStuckAfter);
    } else if (is_stopped_ || has_lingered) {
      --started_;
      return;
    } else {
      has_lingered = wanted_.wait_for(lock, linger_) == std::cv_status::timeout;
    }
  }
}

void ThreadPool::run_step(Entry entry, std::unique_lock<std::mutex>& lock) {
  Queued& queued = *entry.work;
  const Step step = steps_.emplace_back(Step{queued.task.owner, Clock::now()});
  ++queued.running;
  --vacancies_;
  attempt([this] { recruit(); });
  lock.unlock();
  const bool has_more = queued.task.step();
  lock.lock();
  steps_.erase(std::ranges::find_if(
      steps_, [&](Step other) { return other.owner == step.owner && other.began == step.began; }));
  if (!tasks_.contains(entry.number)) {
    // Another thread has seen its end.
  } else if (has_more) {
    --queued.running;
    ++vacancies_;
    return;
  } else {
    vacancies_ -= queued.task.width - queued.running;
    tasks_.remove(entry);
  }
  lock.unlock();
  entry.work.reset();
  lock.lock();
}

void release_in_background(std::shared_ptr<const void> owner) {
  attempt([&] { releases().pool->run(++releases().count, [last = std::move(owner)] {}); });
}

}  // namespace towline
