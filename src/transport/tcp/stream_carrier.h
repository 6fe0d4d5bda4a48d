#pragma once

#include "transport/lane.h"

namespace towline {

/// The payload travels on the lane's socket. Both arguments must outlive the carrier.
std::unique_ptr<Carrier> stream_carrier(const BlockingStream& socket, const Signal& stop);

}  // namespace towline
