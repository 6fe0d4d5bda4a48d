// Takes the place of the files that need verbs.h, in a build without it.
#include "transport/verbs/nic.h"

namespace towline::verbs {

Nics open_nics(const Options& /*options*/) {
  fail(Code::kUnavailable, "Towline was built without the headers of libibverbs",
       hint("install them (on Debian, libibverbs-dev) and build it again"));
}

}  // namespace towline::verbs
