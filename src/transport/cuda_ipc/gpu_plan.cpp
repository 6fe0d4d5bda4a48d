#include "transport/cuda_ipc/gpu_plan.h"

#include "memory/copy.h"
#include "memory/cuda/device_copy.h"

namespace towline {

GpuPlan::GpuPlan(const wire::Grant& grant, Layout destination, GpuMappings& mappings,
                 std::shared_ptr<GpuTrouble> trouble, std::shared_ptr<const SharedMemory> board)
    : source_(grant.segments),
      destination_(std::move(destination)),
      keys_(grant.keys),
      stretches_(grant.stretches),
      lease_{grant.word, grant.stamp},
      board_(std::move(board)),
      trouble_(std::move(trouble)) {
  const std::uint64_t size = destination_.size();
  if (!board_ || source_.size() != size || !stretches_.fit(size))
    malformed("the peer granted memory that is out of bounds");
  const auto is_known = [](const wire::RemoteRegion& region) {
    return region.is(Export::Kind::kCudaIpc) || region.is(Export::Kind::kCudaFiles);
  };
  is_closed_[0] = trouble_->is_closed(Reach::kDirect) || !std::ranges::all_of(keys_, is_known);
  is_closed_[1] = trouble_->is_closed(Reach::kStaged);
  for (std::uint64_t at = 0; at < size && !is_closed_[0]; at = destination_.stretch_at(at).end) {
    if (device_at(at) == kHost || mirrors_.contains(device_at(at))) continue;
    auto& mirrors = mirrors_[device_at(at)];
    for (const wire::RemoteRegion& region : keys_) mirrors.push_back(mappings.mirror(region, device_at(at)));
  }
}

Reach GpuPlan::way_at(std::uint64_t offset) const {
  Reach way = device_at(offset) == kHost ? Reach::kOnHost : stretches_.at(offset).reach;
  if (way == Reach::kDirect && is_closed_[0]) way = Reach::kStaged;
  return way == Reach::kStaged && is_closed_[1] ? Reach::kOnHost : way;
}

std::uint64_t GpuPlan::chunk_bytes(std::uint64_t offset, std::uint64_t most) const {
  const Reach way = way_at(offset);
  if (way != Reach::kOnHost) most = way == Reach::kDirect ? chunk_for(0, 0) : wire::kGpuStageBytes;
  return std::min({most, stretches_.at(offset).end - offset, destination_.stretch_at(offset).end - offset});
}

void GpuPlan::give_up(Reach way, const Outcome& why) const {
  is_closed_.at(static_cast<std::size_t>(way)) = true;
  if (why) trouble_->note(way, *why);
}

bool GpuPlan::is_mapped() const {
  const std::uint64_t size = destination_.size();
  return stretches_.at(0).end == size && destination_.stretch_at(0).end == size &&
         way_at(0) == Reach::kDirect && missing({0, size}).region == nullptr;
}

bool GpuPlan::lacks_a_way() const {
  return is_closed_[1] &&
         (stretches_.has(Reach::kStaged) || (is_closed_[0] && stretches_.has(Reach::kDirect)));
}

cuda::Shifts GpuPlan::shifts_for(int device) const {
  std::vector<cuda::Shifts::Entry> entries;
  for (const auto& mirror : mirrors_.at(device)) {
    const std::shared_ptr<const cuda::Shifts> own = mirror->shifts();
    entries.insert(entries.end(), own->entries().begin(), own->entries().end());
  }
  return cuda::Shifts(std::move(entries));
}

GpuPlan::Missing GpuPlan::missing(Range range) const {
  const int device = device_at(range.offset);
  const cuda::Shifts shifts = shifts_for(device);
  const cuda::Shifts::Entry* latest = nullptr;
  Missing found;
  source_.visit(range, [&](const Layout::Placed& placed) {
    if (found.wanted.size() == wire::kMostSharedFiles) return;
    const Range rest =
        shifts.walk(placed.extent, true, latest, [](std::uint64_t /*shift*/, Range /*part*/) {});
    if (rest.length == 0) return;
    const wire::RemoteRegion* region = &region_at(keys_, rest.offset);
    if (found.region == nullptr) found = {region, mirrors_.at(device)[region - keys_.data()]};
    if (found.region == region) found.wanted.push_back(overlap_of(rest, region->addresses));
  });
  return found;
}

// The lease is also checked first, as a source that has ended it may be about to free the memory.
void GpuPlan::copy(Range range, const Until& until) const {
  confirm();
  const int device = device_at(range.offset);
  const cuda::Shifts shifts = shifts_for(device);
  cuda::copy(device, {source_, range.offset, &shifts}, {destination_, range.offset}, range.length, until);
}

void GpuPlan::confirm() const {
  if (!still_holds(*board_, lease_) && !TOWLINE_WITHOUT(lease_word_of_a_gpu)) throw lease_ended();
}

}  // namespace towline
