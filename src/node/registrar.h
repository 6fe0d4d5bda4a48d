#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "base/fallbacks.h"
#include "memory/pool.h"
#include "memory/region_table.h"
#include "towline/stats.h"

namespace towline {
namespace verbs {
class Fabric;
}

/// Has each backend export a region. That is slow, so it runs without the node's lock. What fails is logged
/// and reported, and that memory is staged. Thread-safe.
class Registrar : public std::enable_shared_from_this<Registrar> {
 public:
  Registrar(Options options, const std::shared_ptr<Pool>& pool, std::shared_ptr<Fallbacks> fallbacks);

  /// `fabric` is empty, and `why_no_rdma` is not, if the node has no RDMA.
  void set_fabric(std::weak_ptr<const verbs::Fabric> fabric, std::string why_no_rdma);
  /// Repeats the proofs of GPUDirect that have failed, if they are due.
  void prove_again();
  bool has_nics() { return current_fabric() != nullptr; }
  /// Grows with each new fabric, and whenever such a proof has passed.
  std::uint64_t nics() const { return nics_; }

  /// The tensors' memory outside the pool, with its owners and without exports.
  std::vector<MemoryRegion> regions_of(const std::vector<Tensor>& tensors) const;
  /// Adds the exports. False if it is GPU memory that is not all mapped. Throws kUnavailable only if a GPU
  /// cannot copy at all.
  bool export_region(MemoryRegion& region);
  /// The process is using that GPU, so the pool is to be pinned, but not before `allow_pinning`. The second
  /// has another thread do it.
  void pin_pool(int device);
  void notice(int device);
  void allow_pinning();
  void report(Stats& stats);

 private:
  std::shared_ptr<const verbs::Fabric> current_fabric();
  void prepare_device(int device);
  void export_to_nics(MemoryRegion& region);
  void export_to_neighbours(MemoryRegion& region);
  void complain(std::string& problem, const std::string& text, bool may_log = true);

  const Options options_;
  const std::weak_ptr<Pool> pool_;
  const std::shared_ptr<Fallbacks> fallbacks_;
  const Range pool_addresses_;
  const int pool_device_;
  std::atomic<std::uint64_t> nics_ = 0;
  std::mutex mutex_;
  std::weak_ptr<const verbs::Fabric> fabric_;
  std::string why_no_rdma_;
  std::uint64_t mended_proofs_ = 0;
  std::set<int> noticed_;
  bool may_pin_ = false;
  std::optional<int> pin_for_;
  /// The latest of each kind.
  std::string rdma_problem_;
  std::string sharing_problem_;
  std::string pinning_problem_;
  std::string kernel_problem_;
};

}  // namespace towline
