// GPU memory that Towline makes for a pool or a ring. Nobody remaps it, so it needs no checks.
#pragma once

#include <optional>

#include "memory/cuda/driver.h"
#include "memory/export.h"

namespace towline::cuda {

/// Whole pages, so that sharing it shows no other memory. It is driver-mapped where the GPU allows that, as a
/// neighbour's mapping of it then stays valid whatever becomes of this process. Throws kUnavailable.
Allocation allocate_own(int device, std::uint64_t bytes);
/// The one that has the address.
std::optional<Range> own_memory_at(std::uint64_t address);

/// Lets neighbours map memory that stays as it is: Towline's own, or a part of one allocation of
/// cudaMalloc's. Waits for the driver, and throws kUnavailable.
std::shared_ptr<Export> export_fixed(Range addresses, int device);
/// For the `bytes` of a peer's export of the kind kCudaIpc. Throws kRefused.
IpcHandle ipc_handle_in(std::string_view bytes);

}  // namespace towline::cuda
