// The buffers at this process's GPU addresses, and the reservations that hold those which the program has
// mapped. One thread watches the reservations while there are any, and retires those that have lost a buffer.
// Any thread may call these. Only the last two never ask the driver.
#pragma once

#include <optional>

#include "memory/cuda/reservation.h"

namespace towline::cuda {

/// How often buffers are looked at while nothing uses them, and so how long old pages stay held.
constexpr Duration kWatchPeriod = std::chrono::milliseconds(250);

/// Nothing unless a GPU's memory lies there.
std::optional<Buffer> buffer_at(std::uint64_t address);
/// Empty unless they have all of the addresses, and lie on that GPU.
Buffers buffers_under(Range addresses, int device);
bool is_current(const Buffer& buffer);
/// Throws kInvalidArgument unless it is.
void check_current(const Buffer& buffer);
Error gpu_memory_gone(Range addresses);

/// The reservation that holds a mapped buffer, from now on if it did not. Throws as `check_current` does.
std::shared_ptr<Reservation> hold(const Buffer& buffer);
/// Null unless one holds it already. Counts as a use.
std::shared_ptr<Reservation> holder_of(const Buffer& buffer);
/// Retires those that have a part of the addresses.
void let_go_of(Range addresses);

}  // namespace towline::cuda
