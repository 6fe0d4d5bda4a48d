#include "memory/cuda/reservation.h"

#include "base/safeguard.h"
#include "base/threads.h"

namespace towline::cuda {

bool Reservation::add(const Buffer& buffer, std::shared_ptr<const Pages> pages) {
  note_use();
  const std::lock_guard lock(mutex_);
  if (is_retired) return false;
  const auto next = held_.upper_bound(buffer.addresses.offset);
  if (next != held_.end() && next->second.buffer.addresses.offset < buffer.addresses.end())
    return next->second.buffer.id == buffer.id;
  held_.emplace(buffer.addresses.end(), Held{buffer, std::move(pages)});
  return true;
}

std::optional<Reservation::Held> Reservation::held_at(std::uint64_t address) const {
  const std::lock_guard lock(mutex_);
  const auto next = held_.upper_bound(address);
  if (next == held_.end() || next->second.buffer.addresses.offset > address) return std::nullopt;
  return next->second;
}

std::optional<Buffer> Reservation::find(std::uint64_t address, std::uint64_t buffer_id) const {
  const std::optional<Held> held = held_at(address);
  if (!held || (held->buffer.id != buffer_id && !TOWLINE_WITHOUT(buffer_id_check))) return std::nullopt;
  return held->buffer;
}

bool Reservation::can_share(const Buffer& buffer) const {
  const std::lock_guard lock(mutex_);
  const auto found = held_.find(buffer.addresses.end());
  return found != held_.end() && found->second.buffer.id == buffer.id && buffer.device == device &&
         found->second.pages->is_shareable;
}

std::shared_ptr<Mirror> Reservation::mirror() const {
  const std::lock_guard lock(mutex_);
  return mirror_;
}

void Reservation::mirror(const Buffer& buffer) {
  const std::shared_ptr<Mirror> own = mirror();
  const std::optional<Held> held = held_at(buffer.addresses.offset);
  if (own && held &&
      (buffer.device != device || attempt([&] { own->map(buffer.addresses, *held->pages, true); })))
    can_mirror_ = false;
}

std::vector<Reservation::File> Reservation::files(std::span<const Range> wanted, std::size_t most) const {
  std::map<std::uint64_t, Held> chosen;
  for (const Range range : wanted) {
    for (std::uint64_t at = range.offset; at < range.end() && chosen.size() < most;) {
      const std::optional<Held> held = held_at(at);
      if (!held) fail(Code::kExpired, "the GPU memory at ", hex(at), " is no longer exported");
      at = chosen.emplace(held->buffer.id, *held).first->second.buffer.addresses.end();
    }
  }
  std::vector<File> made;
  made.reserve(chosen.size());
  for (const auto& [buffer_id, held] : chosen)
    made.push_back({held.buffer.addresses, driver().virtual_memory().export_file(device, *held.pages)});
  return made;
}

Buffers Reservation::held() const {
  const std::lock_guard lock(mutex_);
  Buffers all;
  all.reserve(held_.size());
  for (const auto& [end, one] : held_) all.push_back(one.buffer);
  return all;
}

void Reservation::retire() {
  std::unique_lock lock(mutex_);
  is_retired = true;
  HeldMap pages = std::exchange(held_, {});
  const std::shared_ptr<Mirror> own = std::exchange(mirror_, nullptr);
  lock.unlock();
  if (!pages.empty()) dispose(pages);
}

}  // namespace towline::cuda
