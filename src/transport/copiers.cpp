#include "transport/copiers.h"

#include <algorithm>

#include "memory/copy.h"

namespace towline {

std::uint64_t CopyJob::chunk_bytes() const {
  return chunk_for(source_device, transfer->destination().device());
}

bool CopyJob::step() const {
  const auto chunk = transfer->claim(chunk_bytes());
  if (!chunk) return false;
  bool last = false;
  const Outcome problem = attempt([&] {
    if (prepare) prepare();
    if (const Gate::Pass pass{transfer->gate()}) {
      copy(transfer->destination(), *chunk);
      last = transfer->landed(*chunk);
    }
    if (last && confirm) confirm();
  });
  if (last || problem) transfer->end(problem);
  return true;
}

void Copiers::submit(const std::shared_ptr<const CopyJob>& job, bool caller_helps) {
  const std::uint64_t chunks = (job->transfer->unclaimed() + job->chunk_bytes() - 1) / job->chunk_bytes();
  const std::uint64_t useful = std::min<std::uint64_t>(chunks, limit_);
  const std::lock_guard lock(mutex_);
  if (stopped_ && !caller_helps) fail(Code::kCancelled, "the node was closed");
  for (std::uint64_t share = caller_helps ? 1 : 0; share < useful && !stopped_; ++share) {
    shares_.push_back(job);
    if (started_ < limit_ && started_ < busy_ + shares_.size()) {
      const Outcome problem =
          attempt([this] { threads_.spawn("towline-copy", [self = shared_from_this()] { self->work(); }); });
      if (problem && started_ == 0 && !caller_helps) throw Error(*problem);
      if (!problem) ++started_;
    }
    wanted_.notify_one();
  }
}

void Copiers::stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  wanted_.notify_all();
}

void Copiers::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    wanted_.wait(lock, [this] { return stopped_ || !shares_.empty(); });
    if (shares_.empty()) return;
    auto job = std::move(shares_.front());
    shares_.pop_front();
    ++busy_;
    lock.unlock();
    if (!job->step()) job.reset();
    lock.lock();
    --busy_;
    if (job) shares_.push_back(std::move(job));
  }
}

}  // namespace towline
