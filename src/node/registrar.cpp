#include "node/registrar.h"

#include "base/options.h"
#include "memory/cuda/resources.h"
#include "memory/pool_mappings.h"
#include "transport/shm/gpu_mappings.h"
#include "transport/verbs/fabric.h"

namespace towline {
namespace {

constexpr const char* kStaged = "Some memory is staged, which is slower: ";

}  // namespace

Registrar::Registrar(const Options& options, const std::shared_ptr<Pool>& pool,
                     std::weak_ptr<const verbs::Fabric> fabric, std::string why_no_rdma)
    : options_(options),
      pool_(pool),
      pool_addresses_(pool->addresses()),
      pool_device_(pool->device()),
      fabric_(std::move(fabric)),
      why_no_rdma_(std::move(why_no_rdma)) {}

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

std::vector<MemoryRegion> Registrar::prepare(std::vector<MemoryRegion> regions) {
  for (MemoryRegion& region : regions) {
    notice(region.device);
    if (region.device != kHost) cuda::prepare_device(region.device);
    export_to_nics(region);
    export_to_neighbours(region);
  }
  return regions;
}

void Registrar::export_to_nics(MemoryRegion& region) {
  const auto fabric = fabric_.lock();
  if (!fabric) return;
  const Outcome problem = attempt([&] {
    const auto keys = fabric->register_memory(region.addresses, region.device, !options_.isolate);
    region.exports.push_back(keys);
    if (!keys->problem.empty())
      complain(rdma_problem_, "Some memory goes without some NICs: " + keys->problem);
  });
  if (problem) complain(rdma_problem_, cat(kStaged, problem->what()));
}

void Registrar::export_to_neighbours(MemoryRegion& region) {
  const bool uses_shm = options_.transport == Transport::kAuto || options_.transport == Transport::kShm;
  if (region.device == kHost || options_.isolate || !uses_shm) return;
  const Outcome problem =
      attempt([&] { region.exports.push_back(export_gpu_memory(region.addresses, region.device)); });
  if (problem) complain(cuda_problem_, cat(kStaged, problem->what()));
}

void Registrar::notice(int device) {
  const auto pool = device == kHost || options_.pool == 0 ? nullptr : pool_.lock();
  if (const Outcome problem = pool ? pool->pin(device) : std::nullopt)
    complain(cuda_problem_, cat(kStaged, problem->what()));
}

void Registrar::report(Stats& stats) {
  const auto pool = pool_.lock();
  stats.pool_device = name_of_device(pool_device_);
  stats.pool_pinned = pool && pool->is_pinned();
  stats.cuda = cuda::status();
  const bool is_off = options_.transport == Transport::kShm || options_.transport == Transport::kTcp;
  stats.rdma =
      (is_off ? "off: " : "unavailable: ") + (why_no_rdma_.empty() ? "the node is closed" : why_no_rdma_);
  if (!is_off) stats.rdma_problem = why_no_rdma_;
  if (const auto fabric = fabric_.lock()) fabric->report(stats);
  const std::lock_guard lock(mutex_);
  if (!rdma_problem_.empty()) {
    stats.rdma += ". " + rdma_problem_;
    stats.rdma_problem += (stats.rdma_problem.empty() ? "" : ". ") + rdma_problem_;
  }
  stats.cuda_problem = cuda_problem_;
  if (!cuda_problem_.empty()) stats.cuda += ". " + cuda_problem_;
}

// A cache of many layers would log the same cause for each.
void Registrar::complain(std::string& problem, const std::string& text) {
  std::unique_lock lock(mutex_);
  const bool is_first = std::exchange(problem, text).empty();
  lock.unlock();
  if (is_first && options_.log) options_.log(LogLevel::kWarning, text);
}

}  // namespace towline
