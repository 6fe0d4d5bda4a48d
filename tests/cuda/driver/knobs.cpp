#include "knobs.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "rules.h"

namespace test_cuda {

constinit Knobs knobs;

namespace {

constexpr auto kNames = std::to_array<std::pair<std::string_view, Knobs::Value Knobs::*>>({
    {"started", &Knobs::started},
    {"contexts", &Knobs::contexts},
    {"calls", &Knobs::calls},
    {"polls", &Knobs::polls},
    {"copies", &Knobs::copies},
    {"launches", &Knobs::launches},
    {"unfinished", &Knobs::unfinished},
    {"hung", &Knobs::hung},
    {"host_bytes", &Knobs::host_bytes},
    {"writable_imports", &Knobs::writable_imports},
    {"events", &Knobs::events},
    {"imports", &Knobs::imports},
    {"device_bytes", &Knobs::device_bytes},
    {"registered_bytes", &Knobs::registered_bytes},
    {"unexportable", &Knobs::unexportable},
    {"refuse_memory", &Knobs::refuse_memory},
    {"refuse_imports", &Knobs::refuse_imports},
    {"refuse_pinning", &Knobs::refuse_pinning},
    {"refuse_events", &Knobs::refuse_events},
    {"no_compiler", &Knobs::no_compiler},
    {"has_dma_buf", &Knobs::has_dma_buf},
    {"hang_imports", &Knobs::hang_imports},
    {"hang_pinning", &Knobs::hang_pinning},
    {"unmap_at_once", &Knobs::unmap_at_once},
    {"mapping_waits", &Knobs::mapping_waits},
    {"busy", &Knobs::busy},
    {"hang", &Knobs::hang},
    {"slow_microseconds", &Knobs::slow_microseconds},
    {"fault", &Knobs::fault},
    {"instant", &Knobs::instant},
});

Knobs::Value& knob(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name, &decltype(kNames)::value_type::first);
  if (found == kNames.end()) std::abort();
  return knobs.*found->second;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] std::int64_t test_cuda_get(const char* name) { return knob(name); }

extern "C" [[gnu::visibility("default")]] void test_cuda_set(const char* name, std::int64_t value) {
  const std::lock_guard lock(mutex());
  knob(name) = value;
  changed().notify_all();
}

}  // namespace test_cuda
