// The life of a delivery. No transition happens that is not in this table.
#pragma once

#include <array>
#include <cstdint>

#include "towline/op.h"

namespace towline::protocol {

enum class Trigger : std::uint8_t {
  kRoom,    ///< It has a slot, or a take's `out`.
  kCommit,  ///< A sender has room on all its ranks.
  kFull,    ///< All bytes are here.
  kTake,
  kCancel,
  kExpire,    ///< Nobody took it.
  kFail,      ///< Its last sender failed or gave up.
  kRetract,   ///< Its last sender will ask again.
  kDisplace,  ///< The take in whose `out` it was to land has ended.
};

struct Transition {
  DeliveryState from;
  Trigger trigger;
  DeliveryState to;
};

// clang-format off
constexpr auto kTransitions = std::to_array<Transition>({
    {DeliveryState::kWaiting,  Trigger::kRoom,    DeliveryState::kReserved},
    {DeliveryState::kWaiting,  Trigger::kCancel,  DeliveryState::kCancelled},
    {DeliveryState::kWaiting,  Trigger::kFail,    DeliveryState::kFailed},
    {DeliveryState::kWaiting,  Trigger::kRetract, DeliveryState::kUnknown},
    {DeliveryState::kReserved, Trigger::kCommit,  DeliveryState::kFilling},
    {DeliveryState::kReserved, Trigger::kCancel,  DeliveryState::kCancelled},
    {DeliveryState::kReserved, Trigger::kFail,    DeliveryState::kFailed},
    {DeliveryState::kReserved, Trigger::kRetract, DeliveryState::kUnknown},
    {DeliveryState::kReserved, Trigger::kDisplace, DeliveryState::kWaiting},
    {DeliveryState::kFilling,  Trigger::kFull,    DeliveryState::kReady},
    {DeliveryState::kFilling,  Trigger::kCancel,  DeliveryState::kCancelled},
    {DeliveryState::kFilling,  Trigger::kFail,    DeliveryState::kFailed},
    {DeliveryState::kFilling,  Trigger::kRetract, DeliveryState::kUnknown},
    {DeliveryState::kFilling,  Trigger::kDisplace, DeliveryState::kWaiting},
    {DeliveryState::kReady,    Trigger::kTake,    DeliveryState::kTaken},
    {DeliveryState::kReady,    Trigger::kCancel,  DeliveryState::kCancelled},
    {DeliveryState::kReady,    Trigger::kExpire,  DeliveryState::kExpired},
    {DeliveryState::kReady,    Trigger::kFail,    DeliveryState::kFailed},
});
// clang-format on

/// Applies `trigger` if the table lists it for `state`, and says whether it did.
constexpr bool apply(DeliveryState& state, Trigger trigger) {
  for (const Transition& transition : kTransitions) {
    if (transition.from == state && transition.trigger == trigger) {
      state = transition.to;
      return true;
    }
  }
  return false;
}

}  // namespace towline::protocol
