// Tells a transfer that was slower than the hardware allows from one that took the best route, or the route
// that the settings ask for.
#pragma once

#include "node/session_table.h"

namespace towline {

/// Counts the fallbacks of a transfer that has succeeded, and warns of each kind that nothing has explained.
void note_slow_paths(const NetworkContext& context, const Session& session, const wire::Grant& grant,
                     const Transfer& transfer, const net::Warn& warn);

}  // namespace towline
