#include "memory/pool.h"

#include <algorithm>

#include "base/machine.h"
#include "base/options.h"
#include "base/threads.h"
#include "memory/allocator.h"
#include "memory/cuda/driver.h"
#include "memory/cuda/pinned.h"
#include "memory/pool_mappings.h"

namespace towline {
namespace {

// The kernel would map any size, and kill the process when it is filled.
void check_fits(std::uint64_t pool) {
  const UsableMemory usable = usable_memory();
  // For the pool's page tables, and the node's stacks and buffers.
  const std::uint64_t overhead = std::min(usable.bytes, usable.bytes / 128 + 16 * kMiB);
  if (pool <= usable.bytes - overhead) return;
  fail(Code::kUnavailable, Reason::kTooLarge, "pool is ", format_size(pool),
       ", but this process may use only ", format_size(usable.bytes - overhead), " more for it",
       hint("lower pool (TOWLINE_POOL)", usable.limit_file.empty()
                                             ? ""
                                             : cat(", or raise the memory limit of ",
                                                   format_size(usable.limit), " in ", usable.limit_file)));
}

}  // namespace

Pool::Pool(const Options& options) {
  const std::uint64_t bytes = Allocator::rounded(options.pool);
  if (const std::optional<int> named = parse_device(options.device); named != kHost && bytes > 0) {
    const Outcome problem = attempt([&] {
      device_ = named ? *named : cuda::driver().device_in_use().value_or(0);
      // Whole pages of the GPU, so that exporting the pool shows no other allocation.
      constexpr std::uint64_t kGpuPage = 2 * kMiB;
      const std::uint64_t pages = (bytes + kGpuPage - 1) / kGpuPage;
      cuda::Allocation memory = cuda::driver().allocate(device_, pages * kGpuPage);
      addresses_ = memory.addresses;
      hold_ = std::move(memory.owner);
    });
    if (problem) fail(problem->code(), "device: ", problem->what());
    return;
  }
  if (options.pool > 0) check_fits(options.pool);
  shared_ = SharedMemory::create("towline-pool", bytes);
  addresses_ = shared_->addresses();
  pool_mappings::add(addresses_, shared_->file());
}

Pool::~Pool() {
  if (shared_) pool_mappings::remove(addresses_);
  if (hold_)
    attempt([this] {
      release_in_background(std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
          std::move(shared_), std::move(hold_)));
    });
}

void Pool::prefault() {
  if (shared_) shared_->prefault();
}

Outcome Pool::pin(int device) {
  Outcome problem;
  std::call_once(pinning_, [&] {
    if (!shared_) return;
    problem = attempt([&] { hold_ = cuda::pin(device, addresses_); });
    is_pinned_ = !problem;
  });
  return problem;
}

}  // namespace towline
