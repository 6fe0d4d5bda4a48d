#include <array>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "towline/options.h"

namespace towline {
namespace {

// "MB" is decimal. "MiB", Kubernetes' "Mi" and Docker's "m" are binary.
std::optional<double> unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const auto power = std::string_view("kmgt").find(unit.front());
  if (power == std::string_view::npos) return std::nullopt;
  const std::string_view rest = unit.substr(1);
  if (rest == "b") return std::pow(1000.0, power + 1);
  if (rest.empty() || rest == "i" || rest == "ib") return std::pow(1024.0, power + 1);
  return std::nullopt;
}

}  // namespace

std::uint64_t parse_size(std::string_view text) {
  std::string folded = fold(text);
  std::erase(folded, '_');
  const std::size_t split = folded.find_last_of("0123456789.") + 1;
  const auto number = to_real(std::string_view(folded).substr(0, split));
  const auto unit = unit_bytes(trim(std::string_view(folded).substr(split)));
  if (!number || !unit || !(*number >= 0 && *number * *unit < 0x1p62)) {
    fail(Code::kInvalidArgument, quote(text), " is not a size",
         hint("write bytes, or a unit as in 256MiB or 2 GB"));
  }
  return static_cast<std::uint64_t>(*number * *unit);
}

std::string format_size(std::uint64_t bytes) {
  static constexpr std::array<std::string_view, 7> kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  const std::size_t unit = (std::bit_width(bytes | 1U) - 1) / 10;
  const double value = static_cast<double>(bytes) / std::pow(1024.0, unit);
  const double scale = value < 10 ? 100 : 10;
  return cat(std::round(value * scale) / scale, ' ', kUnits[unit]);
}

}  // namespace towline
