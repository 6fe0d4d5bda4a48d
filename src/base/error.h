#pragma once

#include <cerrno>
#include <optional>
#include <string>
#include <string_view>

#include "base/text.h"
#include "towline/error.h"

namespace towline {

/// How something ended: empty for success.
using Outcome = std::optional<Error>;

struct Hint {
  std::string text;
};

template <class... Parts>
Hint hint(const Parts&... parts) {
  return {cat(parts...)};
}

/// Sets `Error::peer`, and adds nothing to the message.
struct AtPeer {
  std::string_view address;
};

/// Puts an error together from its parts.
class ErrorBuilder {
 public:
  ErrorBuilder();
  Error finish(Code code);

  void add(Reason reason);
  void add(const Hint& hint);
  void add(AtPeer peer);
  void add(const Error& cause);
  template <class Part>
    requires(!std::is_base_of_v<Error, Part>)
  void add(const Part& part) {
    text_ << part;
  }

 private:
  std::ostringstream text_;
  Error::Details details_;
};

/// The message is the parts in order. A `Reason`, an `AtPeer` and a `hint` among them set those fields. An
/// `Error` among them gives its text, and the fields that no other part sets.
template <class... Parts>
Error make_error(Code code, const Parts&... parts) {
  ErrorBuilder builder;
  (builder.add(parts), ...);
  return builder.finish(code);
}

template <class... Parts>
[[noreturn]] void fail(Code code, const Parts&... parts) {
  throw make_error(code, parts...);
}

/// For a peer that has broken the protocol.
template <class... Parts>
[[noreturn]] void malformed(const Parts&... parts) {
  fail(Code::kRefused, Reason::kMalformed, parts...);
}

/// A part for other errors. It has a reason and a hint, if those are the same wherever the error arises.
Error errno_error(int number);
inline std::string errno_text(int number) { return errno_error(number).what(); }

/// Throws "`what`: the text of errno".
[[noreturn]] void fail_errno(Code code, std::string_view what, int number = errno);

/// Throws nothing, even if no memory is left.
Error out_of_resources(const std::exception& cause);

/// Runs `work` and returns what it threw. Exhausted memory or threads become kUnavailable.
template <class Work>
Outcome attempt(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return out_of_resources(error);
  }
}

/// Returns what `work` does. If it throws, the error starts with `subject`.
template <class Work>
auto about(std::string_view subject, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail(error.code(), subject, ": ", error);
  }
}

}  // namespace towline
