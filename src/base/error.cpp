#include "base/error.h"

#include <sys/resource.h>

#include <array>
#include <system_error>

namespace towline {

std::string_view name(Code code) {
  static constexpr std::array<std::string_view, 13> kNames = {
      "Error",   "Timeout",     "Cancelled",       "Expired",  "NotFound", "PeerLost", "PoolFull",
      "Refused", "Unavailable", "InvalidArgument", "Unfenced", "Pending",  "Corrupt"};
  const auto index = static_cast<std::size_t>(code);
  return kNames[index < kNames.size() ? index : 0];
}

std::string errno_text(int number) {
  const std::string text = std::generic_category().message(number);
  if (rlimit files{}; number == EMFILE && ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    return cat(text, "; raise the limit of ", files.rlim_cur, " open files (ulimit -n)");
  }
  return number == ENFILE ? text + "; raise fs.file-max" : text;
}

void fail_errno(Code code, std::string_view what, int number) { fail(code, what, ": ", errno_text(number)); }

}  // namespace towline
