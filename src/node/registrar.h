#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "memory/pool.h"
#include "memory/region_table.h"
#include "towline/stats.h"

namespace towline {
namespace verbs {
class Fabric;
}

/// Has each backend export a region. That is slow, so it runs on callers' threads and without the node's
/// lock. What fails is logged and reported, and that memory is staged.
class Registrar {
 public:
  /// `fabric` is empty, and `why_no_rdma` is not, if the node has no RDMA.
  Registrar(const Options& options, const std::shared_ptr<Pool>& pool,
            std::weak_ptr<const verbs::Fabric> fabric, std::string why_no_rdma);

  /// The tensors' memory outside the pool, with its owners and without exports.
  std::vector<MemoryRegion> regions_of(const std::vector<Tensor>& tensors) const;
  /// Adds the exports. Throws kUnavailable only if a GPU cannot copy at all.
  std::vector<MemoryRegion> prepare(std::vector<MemoryRegion> regions);
  /// The process is using that GPU, or none.
  void notice(int device);
  void report(Stats& stats);

 private:
  void export_to_nics(MemoryRegion& region);
  void export_to_neighbours(MemoryRegion& region);
  void complain(std::string& problem, const std::string& text);

  const Options& options_;
  const std::weak_ptr<Pool> pool_;
  const Range pool_addresses_;
  const int pool_device_;
  const std::weak_ptr<const verbs::Fabric> fabric_;
  const std::string why_no_rdma_;
  std::mutex mutex_;
  /// The latest of each kind.
  std::string rdma_problem_;
  std::string cuda_problem_;
};

}  // namespace towline
