#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "memory/pool.h"
#include "towline/stats.h"
#include "transport/anchors.h"

namespace towline {

/// Makes memory ready for NICs and GPUs. That is slow, so it runs on callers' threads and without the node's
/// lock. What fails is logged and reported, and that memory is staged.
class Anchoring {
 public:
  /// `fabric` is empty, and `why_no_rdma` is not, if the node has no RDMA.
  Anchoring(const Options& options, const std::shared_ptr<Pool>& pool,
            std::weak_ptr<const rdma::Fabric> fabric, std::string why_no_rdma);

  /// Throws kUnavailable only if the GPU cannot copy at all.
  Anchor anchor(Range addresses, int device);
  /// The process is using that GPU, or none.
  void notice(int device);
  void report(Stats& stats);

 private:
  void complain(std::string& problem, const std::string& text);

  const Options& options_;
  const std::weak_ptr<Pool> pool_;
  const int pool_device_;
  const std::weak_ptr<const rdma::Fabric> fabric_;
  const std::string why_no_rdma_;
  std::mutex mutex_;
  /// The latest of each kind.
  std::string rdma_problem_;
  std::string cuda_problem_;
};

}  // namespace towline
