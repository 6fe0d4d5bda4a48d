// One thread for the whole process that polls what cannot wake anybody. It runs only while there is such
// work.
#pragma once

#include <functional>

namespace towline::event_poller {

/// Calls `look` until it returns true, and then destroys it. It must not throw, nor wait for long.
void watch(std::function<bool()> look);

}  // namespace towline::event_poller
