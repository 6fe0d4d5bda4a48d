// A caller's reads and writes by address. Every process has a read-only region and a writable one at the same
// two addresses, so a request that strays into a restarted peer would find memory there.
#include "caller.h"

namespace towline::sim {
namespace {

constexpr std::uint64_t kRegionPages = 6;

std::uint64_t address_of(std::uint64_t region) { return (region + 1) * kMiB; }

}  // namespace

void Caller::expose(std::size_t region) {
  const Span memory = Span::of(pages_of(version_of("region", kRegionPages, true), kRegionPages));
  Exposure& exposure = process_.exposures()[region] = {address_of(region), memory, region == 1};
  process_.turn([&] {
    exposure.is_exposed = !attempt([&] { engine_.expose({{exposure.range(), exposure.is_writable}}); });
  });
}

void Caller::withdraw() {
  const std::size_t region = schedule_.below(2);
  Exposure& exposure = process_.exposures()[region];
  if (!std::exchange(exposure.is_exposed, false)) return;
  const auto on_finish = [this, region, buffer = exposure.memory.buffer](const Outcome& outcome,
                                                                         Entry& /*entry*/) {
    if (!outcome) buffer->reuse();
    process_.later(schedule_.any_scale(200ms), [this, region] { expose(region); });
  };
  // It waits for the writes that it fails.
  process_.begin({"unregister", protocol::Writes::kPermit + protocol::Writes::kGrace, on_finish},
                 [&](OpId op) { engine_.withdraw(op, exposure.address); });
}

// Some reach past the end of the peer's region, or write to the one that is read-only.
void Caller::move_raw(bool is_write) {
  const std::uint64_t pages = 1 + schedule_.below(kMostPages);
  const Exposure& own = process_.exposures()[is_write ? 0 : 1];
  const Span here{own.memory.buffer, schedule_.below(kRegionPages - pages + 1), pages};
  const auto layout =
      std::make_shared<Layout>(Layout::of_pieces({{own.address + here.first * kPage, pages * kPage}}));
  const std::uint64_t region = is_write && !schedule_.one_in(16) ? 1 : 0;
  const std::uint64_t first =
      schedule_.one_in(16) ? kRegionPages - pages + 1 : schedule_.below(kRegionPages - pages + 1);
  const std::vector<Range> there{{address_of(region) + first * kPage, pages * kPage}};
  const std::string address = any_address();
  const Duration timeout = any_timeout() + 1ns;

  Entry entry{is_write ? "write" : "read", timeout, {}, here};
  if (is_write) entry.write = std::make_shared<WriteFate>();
  entry.on_finish = [](const Outcome& outcome, Entry& ended) {
    require(outcome || !ended.write || ended.write->has_landed,
            "promise 2: a write is done only when it has landed");
  };
  process_.begin(std::move(entry), [&](OpId op) {
    is_write ? engine_.write(op, layout, {address, timeout, there})
             : engine_.read(op, layout,
                            {.address = address, .timeout = timeout, .into_pool = false, .pieces = there});
  });
}

}  // namespace towline::sim
