// Only for a module that has libcrypto and libssl linked in, and so shares them with nobody.
#include <openssl/crypto.h>

namespace towline::bindings {
namespace {

// Left alone, this copy would read OPENSSL_CONF, or else a file under its prefix on the machine that built
// it, and load the providers named there, which belong to another libcrypto. It would also free its state
// at exit, under the threads of any node that is still open.
[[gnu::constructor]] void keep_crypto_private() {
  ::OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr);
}

}  // namespace
}  // namespace towline::bindings
