#include "transport/endpoint.h"

#include "base/machine.h"
#include "transport/worker.h"

namespace towline {

NodeResources::NodeResources(const Options& options, std::shared_ptr<ThreadPool> its_pool)
    : isolate(options.isolate),
      has_spare_cores(options.streams < allowed_cores()),
      patience(to_duration(std::max(options.peer_timeout, Seconds(1)), "peer_timeout")),
      pool(std::move(its_pool)) {}

void Endpoint::wake() { worker_->wake(*this); }

void Endpoint::close() {
  is_closed_ = true;
  wake();
}

}  // namespace towline
