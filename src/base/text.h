#pragma once

#include <cstdint>
#include <locale>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

namespace towline {

constexpr std::uint64_t kKiB = 1024;
constexpr std::uint64_t kMiB = 1024 * kKiB;

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

/// Text from a user or a peer, for a message: cut to `limit` bytes, and valid UTF-8 on one line. What could
/// steer a terminal or reorder the line is escaped.
std::string printable(std::string_view text, std::size_t limit = 500);
/// `printable`, shorter and in quotes.
std::string quote(std::string_view text);

/// Adds an entry to a list that is part of a message.
inline void add_to_list(std::string& list, std::string_view entry, std::string_view separator = ", ") {
  if (!list.empty()) list += separator;
  list += entry;
}

/// An address, such as "0x7f10".
inline std::string hex(std::uint64_t number) { return cat("0x", std::hex, number); }

std::string_view trim(std::string_view text);
/// Trimmed and in lower case.
std::string fold(std::string_view text);

/// The whole of `text` as a number, or nothing.
std::optional<std::uint64_t> to_integer(std::string_view text, int base = 10);
std::optional<double> to_real(std::string_view text);

}  // namespace towline
