#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "wire/messages.h"

namespace towline::wire {

constexpr std::size_t kLengthBytes = 4;
/// The most that a stranger can make a node hold. Also the limit on a data connection.
constexpr std::size_t kMaxSmallFrame = 1024;
constexpr std::size_t kMaxWelcome = 64 * kKiB;
constexpr std::size_t kMaxFrame = 64 * kMiB;

/// Appends the frame of `message` to `out`.
void encode(Message&& message, std::string& out);
std::string encode(Message message);

/// The size of the frame that starts `bytes`, or nothing if its length has not arrived.
/// Throws kRefused if it is past `limit`.
std::optional<std::size_t> frame_size(std::string_view bytes, std::size_t limit);

/// Reads one whole frame. Throws kRefused if it is malformed.
Message decode(std::string_view frame);

}  // namespace towline::wire
