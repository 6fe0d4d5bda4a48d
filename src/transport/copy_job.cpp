#include "transport/copy_job.h"

#include <algorithm>

#include "memory/copy.h"

namespace towline {

std::uint64_t CopyJob::chunk_bytes() const {
  return chunk_for(source_device, transfer->destination().device());
}

bool CopyJob::step() const {
  const auto chunk = transfer->claim(chunk_bytes());
  if (!chunk) return false;
  bool has_landed = false;
  bool last = false;
  const Outcome problem = attempt([&] {
    if (prepare) prepare();
    if (const Gate::Pass pass{transfer->gate()}) {
      copy(transfer->destination(), *chunk);
      has_landed = true;
      last = transfer->landed(*chunk);
    }
    if (last && confirm) confirm();
  });
  if (last || problem) transfer->end(problem);
  if (has_landed && !last) transfer->tell_progress(*chunk);
  return true;
}

void submit(ThreadPool& pool, const std::shared_ptr<const CopyJob>& job, bool caller_helps) {
  const std::uint64_t bytes = job->transfer->unclaimed();
  const std::uint64_t chunks = (bytes + job->chunk_bytes() - 1) / job->chunk_bytes();
  const std::uint64_t width = std::min<std::uint64_t>(chunks, pool.size());
  if (width <= (caller_helps ? 1 : 0)) return;
  const Outcome problem = attempt([&] {
    pool.submit({job->owner, [job] { return job->step(); }, bytes, caller_helps ? width - 1 : width});
  });
  if (problem && !caller_helps) throw Error(*problem);
}

}  // namespace towline
