#include <fcntl.h>

#include "base/poller.h"
#include "transport/verbs/ibverbs.h"

namespace towline::verbs {
namespace {

class DeviceEvents final : public NicEvents {
 public:
  explicit DeviceEvents(std::vector<WatchedDevice> devices) : devices_(std::move(devices)) {
    for (std::size_t at = 0; at < devices_.size(); ++at) {
      const int file = devices_[at].context->async_fd;
      ::fcntl(file, F_SETFL, ::fcntl(file, F_GETFL) | O_NONBLOCK);
      poller_.watch(file, at + 1);
    }
  }

  int fd() const override { return poller_.fd(); }

  std::vector<NicEvent> take() override {
    std::vector<NicEvent> events;
    for (const std::uint64_t id : poller_.peek()) {
      const WatchedDevice& device = devices_.at(id - 1);
      ibv_async_event event{};
      if (ibverbs().get_async_event(device.context.get(), &event) == 0) {
        // Destroying a queue pair waits until its events are acknowledged.
        ibverbs().ack_async_event(&event);
      } else if (errno == EAGAIN || errno == EINTR) {
        continue;
      } else {
        // The device has been removed, and its descriptor would be ready for ever.
        poller_.forget(device.context->async_fd);
        event.event_type = IBV_EVENT_DEVICE_FATAL;
      }
      add(device, event, events);
    }
    return events;
  }

 private:
  // A queue pair's failure reaches its reader by itself. On RoCE a port is of no use until it has an address.
  static void add(const WatchedDevice& device, const ibv_async_event& event, std::vector<NicEvent>& events) {
    const ibv_event_type type = event.event_type;
    const bool is_up = type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_GID_CHANGE;
    const bool is_of_a_port = is_up || type == IBV_EVENT_PORT_ERR;
    if (!is_of_a_port && type != IBV_EVENT_DEVICE_FATAL && type != IBV_EVENT_CQ_ERR) return;
    const auto kind = is_up                        ? NicEvent::Kind::kPortUp
                      : type == IBV_EVENT_PORT_ERR ? NicEvent::Kind::kTrouble
                                                   : NicEvent::Kind::kDeviceLost;
    for (const auto& [number, name] : device.ports) {
      if (!is_of_a_port || number == event.element.port_num)
        events.push_back({kind, name, ibverbs().event_type_str(type)});
    }
  }

  const std::vector<WatchedDevice> devices_;
  const Poller poller_;
};

}  // namespace

std::shared_ptr<NicEvents> watch_devices(std::vector<WatchedDevice> devices) {
  return std::make_shared<DeviceEvents>(std::move(devices));
}

}  // namespace towline::verbs
