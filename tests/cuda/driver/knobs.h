// What tests read and set by name, through test_cuda_get and test_cuda_set.
#pragma once

#include <atomic>
#include <cstdint>

namespace test_cuda {

/// "Watched" work is the copies and kernels on streams of raised priority: Towline's, and not the tests' own.
struct Knobs {
  using Value = std::atomic<std::int64_t>;

  Value started = 0;
  Value contexts = 0;
  /// All calls, and those of them that ask whether work has ended.
  Value calls = 0;
  Value polls = 0;
  /// Watched work that has been issued, how much of it has yet to end, and how much is held by `hang`.
  Value copies = 0;
  Value launches = 0;
  Value unfinished = 0;
  Value hung = 0;
  /// What kernels have read or written of host memory.
  Value host_bytes = 0;
  Value writable_imports = 0;
  /// What exists now.
  Value events = 0;
  Value imports = 0;
  Value device_bytes = 0;
  Value registered_bytes = 0;

  /// Memory that is allocated meanwhile can never be exported, like that of cudaMallocAsync.
  Value unexportable = 0;
  Value refuse_memory = 0;
  Value refuse_imports = 0;
  Value refuse_pinning = 0;
  Value refuse_events = 0;
  Value no_compiler = 0;
  Value has_dma_buf = 0;
  /// These calls wait meanwhile.
  Value hang_imports = 0;
  Value hang_pinning = 0;
  /// cuda.h leaves open whether these wait for the whole GPU. By default cuMemUnmap does, and cuMemSetAccess
  /// does not.
  Value unmap_at_once = 0;
  Value mapping_waits = 0;
  /// Watched work does not start meanwhile.
  Value busy = 0;
  /// Once started it waits meanwhile, takes this much longer, or leaves its context with this fault.
  Value hang = 0;
  Value slow_microseconds = 0;
  Value fault = 0;
  /// For a benchmark of all else: watched work and events end within their calls, and no byte moves.
  Value instant = 0;
};

extern Knobs knobs;

}  // namespace test_cuda
