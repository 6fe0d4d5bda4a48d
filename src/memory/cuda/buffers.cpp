#include "memory/cuda/buffers.h"

#include <thread>

#include "base/per_process.h"
#include "base/safeguard.h"
#include "base/threads.h"

namespace towline::cuda {
namespace {

// Mapping takes milliseconds, so memory that is used now and then should stay mapped.
constexpr Duration kIdleLife = std::chrono::seconds(10);

struct ReservationTable {
  std::mutex mutex;
  std::map<std::uint64_t, std::shared_ptr<Reservation>> by_start;
  bool is_watched = false;

  std::shared_ptr<Reservation> find(Range reserved) {
    const std::lock_guard lock(mutex);
    const auto found = by_start.find(reserved.offset);
    return found != by_start.end() && found->second->addresses.length == reserved.length ? found->second
                                                                                         : nullptr;
  }

  /// Empty if none is left, which ends the watch.
  std::vector<std::shared_ptr<Reservation>> to_watch() {
    const std::lock_guard lock(mutex);
    std::erase_if(by_start, [](const auto& entry) { return entry.second->is_retired.load(); });
    std::vector<std::shared_ptr<Reservation>> all;
    all.reserve(by_start.size());
    for (const auto& [start, reservation] : by_start) all.push_back(reservation);
    is_watched = !all.empty();
    return all;
  }
};

ReservationTable& reservations() { return per_process<ReservationTable>(); }

void watch_reservations() {
  for (bool goes_on = true; goes_on;) {
    std::this_thread::sleep_for(kWatchPeriod);
    attempt([&] {
      const std::vector<std::shared_ptr<Reservation>> all = reservations().to_watch();
      goes_on = !all.empty();
      for (const auto& one : all) {
        const bool is_stale =
            !std::ranges::all_of(one->held(), is_current) && !TOWLINE_WITHOUT(watching_buffers);
        if (is_stale || Clock::now() - one->used_at() > kIdleLife) one->retire();
      }
    });
  }
}

}  // namespace

std::optional<Buffer> buffer_at(std::uint64_t address) {
  std::optional<Buffer> buffer = driver().look_up(address);
  if (!buffer || buffer->kind == Buffer::Kind::kAllocated) return buffer;
  const std::shared_ptr<Reservation> reservation = reservations().find(buffer->reservation);
  if (auto known = reservation ? reservation->find(address, buffer->id) : std::nullopt) return known;
  return driver().describe(*buffer, address);
}

Buffers buffers_under(Range addresses, int device) {
  Buffers found;
  for (std::uint64_t at = addresses.offset; at < addresses.end(); at = found.back().addresses.end()) {
    const std::optional<Buffer> buffer = buffer_at(at);
    if (!buffer || buffer->device != device) return {};
    found.push_back(*buffer);
  }
  return found;
}

bool is_current(const Buffer& buffer) {
  const std::optional<Buffer> now = driver().look_up(buffer.addresses.offset);
  return now && (now->id == buffer.id || TOWLINE_WITHOUT(buffer_id_check));
}

void check_current(const Buffer& buffer) {
  if (!is_current(buffer)) throw gpu_memory_gone(buffer.addresses);
}

Error gpu_memory_gone(Range addresses) {
  return make_error(Code::kInvalidArgument, Reason::kMemoryGone, "the GPU memory at ", hex(addresses.offset),
                    " is gone: it was freed, unmapped or given new pages",
                    hint("let its transfers end before you free it or put it to sleep"));
}

std::shared_ptr<Reservation> holder_of(const Buffer& buffer) {
  std::shared_ptr<Reservation> reservation = reservations().find(buffer.reservation);
  if (!reservation || !reservation->find(buffer.addresses.offset, buffer.id)) return nullptr;
  reservation->note_use();
  return reservation;
}

std::shared_ptr<Reservation> hold(const Buffer& buffer) {
  if (auto known = holder_of(buffer)) return known;
  const std::shared_ptr<const Pages> pages =
      driver().virtual_memory().retain(buffer.device, buffer.addresses.offset);
  // Only this shows that the pages are those of the buffer.
  check_current(buffer);
  if (!pages) throw gpu_memory_gone(buffer.addresses);
  ReservationTable& table = reservations();
  const std::lock_guard lock(table.mutex);
  if (!table.is_watched) Threads().spawn("towline-buffers", watch_reservations);
  table.is_watched = true;
  const auto found = table.by_start.find(buffer.reservation.offset);
  if (found != table.by_start.end()) {
    Reservation& known = *found->second;
    if (known.addresses.length == buffer.reservation.length && known.add(buffer, pages)) return found->second;
    known.retire();
  }
  auto made = std::make_shared<Reservation>(buffer.reservation, buffer.device);
  made->add(buffer, pages);
  return table.by_start[buffer.reservation.offset] = std::move(made);
}

void let_go_of(Range addresses) {
  ReservationTable& table = reservations();
  const std::lock_guard lock(table.mutex);
  for (const auto& [start, reservation] : table.by_start) {
    if (overlap_of(reservation->addresses, addresses).length > 0) reservation->retire();
  }
}

}  // namespace towline::cuda
