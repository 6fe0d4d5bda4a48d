#include "base/crypto.h"
#include "transport/verbs/endpoints.h"
#include "transport/verbs/reader.h"

namespace towline::verbs {
namespace {

constexpr Duration kProbeTimeout = std::chrono::seconds(8);

/// A reader that takes no chunks, and opens rails until one is up.
class Probe final : public VerbsReader {
 public:
  Probe(std::shared_ptr<Path> path, net::Stream stream, std::shared_ptr<NodeResources> node,
        std::function<void()> on_success)
      : VerbsReader(std::move(path), std::move(stream), std::move(node), random_id(), nullptr),
        on_success_(std::move(on_success)) {}

  Wait poll(Time now) override {
    Wait wait = VerbsReader::poll(now);
    if (!on_success_) return wait;
    if (rails() && rails()->count(Rail::State::kUp) > 0) {
      std::exchange(on_success_, nullptr)();
    } else if (now > deadline_ || (rails() && !rails()->has_hope({}))) {
      fail(Code::kUnavailable, Reason::kNoTransport, "no READ from the peer works",
           hint("check the fabric with ib_read_bw, or choose NICs with device_name and gid_index"), ". ",
           path().problems());
    } else if (rails()) {
      rails()->choose({}, now);
    }
    wait.until = std::min(wait.until, now + kPollPeriod);
    return wait;
  }

 private:
  std::function<void()> on_success_;
  const Time deadline_ = Clock::now() + kProbeTimeout;
};

}  // namespace

std::shared_ptr<StreamEndpoint> make_probe(std::shared_ptr<Path> path, net::Stream stream,
                                           std::shared_ptr<NodeResources> node,
                                           std::function<void()> on_success) {
  return std::make_shared<Probe>(std::move(path), std::move(stream), std::move(node), std::move(on_success));
}

}  // namespace towline::verbs
