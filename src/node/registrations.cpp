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
  for (auto& [key, owner] : regions_of(tensors)) {
    registry_.add({key.first, key.second});
    lasting_.emplace(key, std::move(owner));
  }
}

Registrations::Owners Registrations::remove(const std::vector<Tensor>& tensors) {
  const auto regions = regions_of(tensors);
  std::map<Key, std::size_t> wanted;
  for (const auto& [key, owner] : regions) {
    if (++wanted[key] > lasting_.count(key)) {
      fail(Code::kInvalidArgument, "a tensor to unregister is not registered");
    }
  }
  Owners owners;
  for (const auto& [key, owner] : regions) {
    registry_.remove({key.first, key.second});
    owners.push_back(std::move(lasting_.extract(key).mapped()));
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

std::vector<std::pair<Registrations::Key, std::shared_ptr<void>>> Registrations::regions_of(
    const std::vector<Tensor>& tensors) const {
  std::vector<std::pair<Key, std::shared_ptr<void>>> regions;
  for (const Tensor& tensor : tensors) {
    const Layout layout = Layout::of({tensor});
    for (const Range extent : layout.extents()) {
      if (!pool_.contains(extent)) regions.emplace_back(Key{extent.offset, extent.length}, tensor.owner);
    }
  }
  return regions;
}

}  // namespace towline
