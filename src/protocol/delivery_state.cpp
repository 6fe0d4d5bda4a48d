#include "protocol/delivery_state.h"

namespace towline {

std::string_view name(DeliveryState state) {
  static constexpr std::array<std::string_view, 9> kNames = {
      "unknown", "waiting", "reserved", "filling", "ready", "taken", "cancelled", "expired", "failed"};
  return kNames.at(static_cast<std::size_t>(state));
}

}  // namespace towline
