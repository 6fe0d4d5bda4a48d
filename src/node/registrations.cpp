#include "node/registrations.h"

#include "base/error.h"

namespace towline {

void Registrations::acquire(const Layout& layout) {
  for (const Range extent : layout.extents()) {
    if (!pool_.contains(extent)) registry_.add(extent);
  }
}

void Registrations::release(const Layout& layout) {
  for (const Range extent : layout.extents()) {
    if (!pool_.contains(extent)) registry_.remove(extent);
  }
}

void Registrations::add(const std::vector<Tensor>& tensors) {
  for (Held& region : regions_of(tensors)) {
    registry_.add(region.addresses);
    lasting_.emplace(region.key(), std::move(region.owner));
  }
}

Registrations::Owners Registrations::remove(const std::vector<Tensor>& tensors) {
  const auto regions = regions_of(tensors);
  std::map<Key, std::size_t> wanted;
  for (const Held& region : regions) {
    if (++wanted[region.key()] > lasting_.count(region.key())) {
      fail(Code::kInvalidArgument, "a tensor to unregister is not registered");
    }
  }
  Owners owners;
  for (const Held& region : regions) {
    registry_.remove(region.addresses);
    owners.push_back(std::move(lasting_.extract(region.key()).mapped()));
  }
  return owners;
}

Registrations::Owners Registrations::clear() {
  Owners owners;
  for (auto& [key, owner] : lasting_) {
    registry_.remove({key.first, key.second});
    owners.push_back(std::move(owner));
  }
  lasting_.clear();
  return owners;
}

std::vector<Range> Registrations::in_pool(const Layout& layout) const {
  std::vector<Range> inside;
  for (const Range extent : layout.extents()) {
    if (pool_.contains(extent)) inside.push_back(extent);
  }
  return inside;
}

std::vector<Registrations::Held> Registrations::regions_of(const std::vector<Tensor>& tensors) const {
  std::vector<Held> regions;
  for (const Tensor& tensor : tensors) {
    const Layout layout = Layout::of({tensor});
    for (const Range extent : layout.extents()) {
      if (!pool_.contains(extent)) regions.push_back({extent, tensor.device, tensor.owner});
    }
  }
  return regions;
}

}  // namespace towline
