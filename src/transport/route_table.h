// Which route a transfer takes. The source grants the first of its session's transport that suits its memory
// and its reader. A reader that cannot take that one takes the transport's last, which always works.
// The routes that use a GPU or a NIC are then chosen again for each stretch of the payload.
#pragma once

#include <array>

#include "transport/route.h"
#include "wire/messages.h"

namespace towline {

/// Where one end of a transfer lies, as bits. It counts as on a GPU if a part of it is.
enum Place : std::uint8_t { kInPool = 1, kInHost = 2, kOnGpu = 4, kAnywhere = 7 };

struct RouteRule {
  Transport transport;
  wire::Route granted;
  Route route;
  unsigned sources = kAnywhere;
  unsigned destinations = kAnywhere;
  /// What the reader must have said that it can do.
  bool wire::Abilities::* needs_ability = nullptr;
  /// The kernel and a NIC pay by the run, so short runs are better packed by the source.
  bool takes_short_runs = true;
};

// A reader without a GPU of its own in a transfer is not made to start CUDA for it.
constexpr auto kRouteTable = std::to_array<RouteRule>({
    {Transport::kShm, wire::Route::kMapped, Route::kMapped, kInPool, kAnywhere, &wire::Abilities::map},
    {Transport::kShm, wire::Route::kCudaIpc, Route::kCudaIpc, kOnGpu, kOnGpu, &wire::Abilities::map},
    {Transport::kShm, wire::Route::kAttach, Route::kAttach, kInPool | kInHost, kAnywhere,
     &wire::Abilities::attach, false},
    {Transport::kShm, wire::Route::kFetched, Route::kRing},
    {Transport::kRdma, wire::Route::kRdma, Route::kRdma, kAnywhere, kAnywhere, nullptr, false},
    {Transport::kRdma, wire::Route::kFetched, Route::kRdma},
    {Transport::kTcp, wire::Route::kFetched, Route::kStream},
});

/// The reader's choice. Throws kRefused if the transport has no such route.
inline Route route_for(Transport transport, wire::Route granted, const Layout& destination) {
  for (const RouteRule& rule : kRouteTable) {
    if (rule.transport != transport || rule.granted != granted) continue;
    const bool suits = (rule.destinations & (destination.device() == kHost ? kInHost : kOnGpu)) != 0;
    return suits ? rule.route : route_for(transport, wire::Route::kFetched, destination);
  }
  malformed("the peer granted a route that this connection does not have");
}

}  // namespace towline
