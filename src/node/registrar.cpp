#include "node/registrar.h"

#include "base/options.h"
#include "base/safeguard.h"
#include "memory/cuda/buffers.h"
#include "memory/cuda/own_memory.h"
#include "memory/cuda/resources.h"
#include "memory/pool_mappings.h"
#include "transport/verbs/fabric.h"

namespace towline {
namespace {

constexpr const char* kStaged = "Some memory is staged, which is slower: ";

// Driver-mapped memory needs nothing in advance, as it is exported at its first use.
void check_shareable(const cuda::Buffer& buffer) {
  if (buffer.kind == cuda::Buffer::Kind::kOther) {
    cuda::driver().virtual_memory();
    fail(Code::kUnavailable, "it is neither from cudaMalloc nor driver-mapped",
         hint("with torch, do not choose the backend cudaMallocAsync"));
  }
  if (buffer.kind == cuda::Buffer::Kind::kAllocated || cuda::hold(buffer)->can_share(buffer)) return;
  fail(Code::kUnavailable, "its maker has not asked for memory that can be shared by file descriptor",
       hint("with vLLM, --no-enable-extensible-kv-cache saves that copy"));
}

}  // namespace

Registrar::Registrar(Options options, const std::shared_ptr<Pool>& pool, std::shared_ptr<Fallbacks> fallbacks)
    : options_(std::move(options)),
      pool_(pool),
      fallbacks_(std::move(fallbacks)),
      pool_addresses_(pool->addresses()),
      pool_device_(pool->device()) {}

void Registrar::set_fabric(std::weak_ptr<const verbs::Fabric> fabric, std::string why_no_rdma) {
  const std::lock_guard lock(mutex_);
  fabric_ = std::move(fabric);
  why_no_rdma_ = std::move(why_no_rdma);
  rdma_problem_.clear();
  ++nics_;
}

void Registrar::prove_again() {
  const auto fabric = current_fabric();
  const std::uint64_t mended = fabric ? fabric->prove_again() : 0;
  const std::lock_guard lock(mutex_);
  if (std::exchange(mended_proofs_, mended) >= mended) return;
  rdma_problem_.clear();
  ++nics_;
}

std::shared_ptr<const verbs::Fabric> Registrar::current_fabric() {
  const std::lock_guard lock(mutex_);
  return fabric_.lock();
}

std::vector<MemoryRegion> Registrar::regions_of(const std::vector<Tensor>& tensors) const {
  std::vector<MemoryRegion> regions;
  for (const Tensor& tensor : tensors) {
    const Layout layout = Layout::of({tensor});
    for (const Range extent : layout.extents()) {
      if (!pool_addresses_.contains(extent) && pool_mappings::extents_under(pool_addresses_, extent).empty())
        regions.push_back({extent, false, tensor.device, MemoryRegion::Kind::kRegistered, tensor.owner});
    }
  }
  return regions;
}

// The buffers are noted first. Should they change meanwhile, the exports then count as stale.
bool Registrar::export_region(MemoryRegion& region) {
  const auto pool = region.kind == MemoryRegion::Kind::kPool ? pool_.lock() : nullptr;
  if (region.kind == MemoryRegion::Kind::kPool && !pool) return false;
  region.nics = nics_;
  if (region.is_callers_gpu_memory()) {
    cuda::Buffers buffers = cuda::buffers_under(region.addresses, region.device);
    region.buffers = buffers.empty() ? nullptr : std::make_shared<cuda::Buffers>(std::move(buffers));
    if (!region.buffers) return false;
  }
  if (region.device != kHost) prepare_device(region.device);
  export_to_nics(region);
  export_to_neighbours(region);
  for (const auto& one : region.exports) one->buffers = region.buffers;
  return true;
}

void Registrar::export_to_nics(MemoryRegion& region) {
  const auto fabric = current_fabric();
  if (!fabric) return;
  const Outcome problem = attempt([&] {
    const auto keys = fabric->register_memory(region.addresses, region.device, !options_.isolate);
    region.exports.push_back(keys);
    if (!keys->problem.empty())
      complain(rdma_problem_, "Some memory goes without some NICs: " + keys->problem);
  });
  if (!problem) return;
  fallbacks_->explain(Fallback::kRdmaStaged, cat(kStaged, problem->what()));
  complain(rdma_problem_, cat(kStaged, problem->what()),
           region.device == kHost || !fabric->has_told_of_gpudirect.exchange(true));
}

void Registrar::export_to_neighbours(MemoryRegion& region) {
  if (region.device == kHost || options_.isolate || !allows_shm(options_)) return;
  const Outcome problem = attempt([&] {
    const bool is_own = cuda::own_memory_at(region.addresses.offset).has_value();
    if (!is_own) std::ranges::for_each(*region.buffers, check_shareable);
    if (is_own || region.buffers->front().kind == cuda::Buffer::Kind::kAllocated)
      region.exports.push_back(cuda::export_fixed(region.addresses, region.device));
  });
  if (problem && problem->reason() != Reason::kMemoryGone) {
    complain(
        sharing_problem_,
        cat("Some GPU memory is copied once more on its GPU for readers on this host: ", problem->what()));
  }
}

void Registrar::prepare_device(int device) {
  if (const Outcome problem = cuda::prepare_device(device))
    complain(kernel_problem_, cat("Each page on ", name_of_device(device),
                                  " takes a copy of its own, which is slower: ", problem->what()));
  pin_pool(device);
}

void Registrar::allow_pinning() {
  std::unique_lock lock(mutex_);
  may_pin_ = true;
  const std::optional<int> device = pin_for_;
  lock.unlock();
  if (device) pin_pool(*device);
}

void Registrar::pin_pool(int device) {
  {
    const std::lock_guard lock(mutex_);
    pin_for_ = device;
    if (!may_pin_) return;
  }
  const auto pool = options_.pool == 0 ? nullptr : pool_.lock();
  if (const Outcome problem = pool ? pool->pin(device) : std::nullopt)
    complain(pinning_problem_, cat(kStaged, problem->what()));
}

// Until the pool is pinned, its copies go through buffers that are.
void Registrar::notice(int device) {
  if (device == kHost) return;
  std::unique_lock lock(mutex_);
  const bool is_new = noticed_.insert(device).second;
  lock.unlock();
  if (!is_new) return;
  if (TOWLINE_WITHOUT(pinning_aside)) return pin_pool(device);
  Threads().spawn("towline-cuda",
                  [self = shared_from_this(), device] { attempt([&] { self->prepare_device(device); }); });
}

void Registrar::report(Stats& stats) {
  const auto pool = pool_.lock();
  stats.pool_device = name_of_device(pool_device_);
  stats.pool_pinned = pool && pool->is_pinned();
  stats.cuda = cuda::status();
  std::shared_ptr<const verbs::Fabric> fabric;
  const std::lock_guard lock(mutex_);
  const bool is_off = !allows_rdma(options_);
  stats.rdma =
      (is_off ? "off: " : "unavailable: ") + (why_no_rdma_.empty() ? "the node is closed" : why_no_rdma_);
  if (!is_off) stats.rdma_problem = why_no_rdma_;
  fabric = fabric_.lock();
  if (fabric) fabric->report(stats);
  const auto add = [](const std::string& problem, std::string& status, std::string& problems) {
    if (problem.empty()) return;
    status += ". " + problem;
    problems += (problems.empty() ? "" : ". ") + problem;
  };
  add(rdma_problem_, stats.rdma, stats.rdma_problem);
  for (const std::string& problem : {sharing_problem_, pinning_problem_, kernel_problem_})
    add(problem, stats.cuda, stats.cuda_problem);
}

// A cache of many layers would log the same cause for each.
void Registrar::complain(std::string& problem, const std::string& text, bool may_log) {
  std::unique_lock lock(mutex_);
  const bool is_first = std::exchange(problem, text).empty();
  lock.unlock();
  if (is_first && may_log && options_.log) options_.log(LogLevel::kWarning, text);
}

}  // namespace towline
