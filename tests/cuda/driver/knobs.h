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
  /// Watched work that has been issued, and how much of it has yet to end.
  Value copies = 0;
  Value launches = 0;
  Value unfinished = 0;
  /// What exists now.
  Value events = 0;
  Value imports = 0;
  Value device_bytes = 0;
  Value registered_bytes = 0;

  /// Memory that is allocated meanwhile can never be exported.
  Value unexportable = 0;
  Value refuse_imports = 0;
  Value refuse_pinning = 0;
  Value refuse_events = 0;
  /// Imports wait meanwhile.
  Value hang_imports = 0;
  Value has_dma_buf = 0;
  /// Watched work waits meanwhile, takes this much longer, or leaves its context with this fault.
  Value hang = 0;
  Value slow_microseconds = 0;
  Value fault = 0;
};

extern Knobs knobs;

}  // namespace test_cuda
