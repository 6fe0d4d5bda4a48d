#pragma once

#include <functional>

#include "base/thread_pool.h"
#include "node/registrar.h"

namespace towline {

/// Keeps the exports of a node's regions true. It drops those of GPU memory that has been unmapped, so that
/// they keep no old pages, and makes new ones once it is back or the NICs have changed. Meanwhile transfers
/// check for themselves, and are staged. It also has failed proofs of GPUDirect repeated. All calls need the
/// node's lock.
class RegionKeeper {
 public:
  /// Gives a region the exports of its argument, in a turn that it takes itself. False once the node is
  /// closed.
  using Renew = std::function<bool(MemoryRegion&)>;

  RegionKeeper(const RegionTable& regions, std::shared_ptr<Registrar> registrar,
               std::shared_ptr<ThreadPool> pool, Renew renew)
      : regions_(regions),
        registrar_(std::move(registrar)),
        pool_(std::move(pool)),
        renew_(std::move(renew)) {}

  /// Some regions may have keys of other NICs than the registrar's.
  void check_all() { checks_all_ = true; }
  void tick(Time now);
  Time next_deadline() const { return checks_all_ || regions_.has_gpu_memory() ? next_ : kNever; }

 private:
  const RegionTable& regions_;
  const std::shared_ptr<Registrar> registrar_;
  const std::shared_ptr<ThreadPool> pool_;
  const Renew renew_;
  /// Lives while a check runs.
  std::weak_ptr<const void> checking_;
  bool checks_all_ = false;
  Time next_{};
};

}  // namespace towline
