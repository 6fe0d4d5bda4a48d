#include "transport/shm/link.h"

#include <algorithm>

#include "transport/blocking_stream.h"
#include "transport/shm/neighbour.h"
#include "transport/shm/ring_carrier.h"

namespace towline {
namespace {

class ShmLink final : public Link {
 public:
  explicit ShmLink(const Home& home) : home_(home) {}

  Transport transport() const override { return Transport::kShm; }
  std::string findings() const override {
    return neighbour_ ? neighbour_->findings() : "same host; the peer's own stats say how it reads";
  }

  // The kernel pays by the run, so short runs are better packed into the ring.
  Opening open(const Layout& source, wire::Abilities reader) const override {
    if (!home_.lends_pages) return {};
    if (source.device() != kHost) return reader.map ? open_gpu_memory(source) : Opening{};
    if (reader.map && source.lies_within(home_.pool))
      return {wire::Route::kMapped, source.rebased(home_.pool.offset, 0).segments()};
    if (reader.attach && !source.is_fine() && source.size() <= home_.attach_limit)
      return {wire::Route::kAttach, source.segments()};
    return {};
  }

  LaneSource lane_source() const override {
    const std::shared_ptr<SharedMemory> ring = create_ring();
    return {
        [ring](const BlockingStream& socket, const Signal& stop) { return ring_carrier(socket, stop, ring); },
        {ring->file()}};
  }

  void meet(const Introduction& source) override {
    neighbour_ = std::make_unique<Neighbour>(source, home_.isolate);
  }
  wire::Abilities abilities() const override { return neighbour_->abilities(); }

  Way way(const wire::Grant& grant, const std::shared_ptr<Transfer>& transfer) override {
    if (grant.route == wire::Route::kRdma) refuse_route();
    Way direct = neighbour_->way(grant, transfer);
    return direct.job ? std::move(direct) : Way{Route::kRing};
  }

  LaneReader lane_reader() const override {
    return [pace = home_.has_spare_cores ? Pace::kOverlapped : Pace::kInTurns](
               const BlockingStream& socket, const std::vector<Fd>& files, const Signal& stop) {
      if (files.empty()) fail(Code::kRefused, "the peer sent no ring");
      try {
        return fetcher_of(ring_carrier(socket, stop, SharedMemory::open(files[0]), pace), socket, stop);
      } catch (const Error& error) {
        // If the source opened this lane, it takes it for open.
        net::turn_away(socket.stream(), error);
        throw;
      }
    };
  }

  bool fall_back(Route route, const Error& why) override {
    return why.code() == Code::kUnavailable && neighbour_->give_up(route, why);
  }
  void retire(std::uint64_t window) override { neighbour_->retire(window); }

 private:
  Opening open_gpu_memory(const Layout& source) const {
    ExportSet exports = home_.regions->exports(source, Export::Kind::kCudaIpc, Right::kRead);
    const wire::RemoteKeys keys = wire::remote_keys(exports);
    // A reader maps each segment as a whole.
    const auto is_in_one = [&](Range extent) {
      return region_at(keys, extent.offset).addresses.contains(extent);
    };
    if (exports.empty() || !std::ranges::all_of(source.extents(), is_in_one)) return {};
    return {wire::Route::kCudaIpc, source.segments(), std::move(exports)};
  }

  Home home_;
  std::unique_ptr<Neighbour> neighbour_;
};

}  // namespace

std::unique_ptr<Link> shm_link(const Home& home) { return std::make_unique<ShmLink>(home); }

}  // namespace towline
