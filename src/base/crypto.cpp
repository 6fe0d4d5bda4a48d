#include "base/crypto.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <sys/random.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "base/fd.h"
#include "base/safeguard.h"

namespace towline {

// From the kernel, as OpenSSL keeps a generator for each thread, and takes locks when that thread ends.
std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  for (std::size_t done = 0; done < count;) {
    const ssize_t more = ::getrandom(bytes.data() + done, count - done, 0);
    if (more < 0 && errno != EINTR) fail_errno(Code::kUnavailable, "the kernel gives no random numbers");
    if (more > 0) done += static_cast<std::size_t>(more);
  }
  return bytes;
}

std::uint64_t random_id() {
  std::uint64_t id = 0;
  while (id == 0) std::memcpy(&id, random_bytes(sizeof id).data(), sizeof id);
  return id;
}

std::string hmac_sha256(std::string_view key, std::string_view message) {
  const std::string stored(key);  // OpenSSL reads a null key as "reuse the last one".
  std::string mac(SHA256_DIGEST_LENGTH, '\0');
  const auto no_fork = hold_off_forks();
  if (::HMAC(::EVP_sha256(), stored.data(), static_cast<int>(stored.size()),
             reinterpret_cast<const unsigned char*>(message.data()), message.size(),
             reinterpret_cast<unsigned char*>(mac.data()), nullptr) == nullptr) {
    fail(Code::kUnavailable, Reason::kEncryption, "OpenSSL cannot compute HMAC-SHA256",
         hint("check the providers in the host's openssl.cnf"));
  }
  return mac;
}

std::uint64_t gmac(std::uint64_t key, std::string_view message) {
  const std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> context(::EVP_CIPHER_CTX_new(),
                                                                           ::EVP_CIPHER_CTX_free);
  std::array<unsigned char, 16> whole_key{};
  std::memcpy(whole_key.data(), &key, sizeof key);
  std::array<unsigned char, 16> zeros{};
  std::uint64_t tag = 0;
  int length = 0;
  const auto start = [&] {
    const auto no_fork = hold_off_forks();
    return ::EVP_EncryptInit_ex(context.get(), ::EVP_aes_128_gcm(), nullptr, whole_key.data(), zeros.data());
  };
  if (!context || start() != 1 ||
      ::EVP_EncryptUpdate(context.get(), nullptr, &length,
                          reinterpret_cast<const unsigned char*>(message.data()),
                          static_cast<int>(message.size())) != 1 ||
      ::EVP_EncryptFinal_ex(context.get(), zeros.data(), &length) != 1 ||
      ::EVP_CIPHER_CTX_ctrl(context.get(), EVP_CTRL_GCM_GET_TAG, sizeof tag, &tag) != 1) {
    fail(Code::kUnavailable, "OpenSSL cannot compute AES-GMAC, which checksum=True needs",
         hint("check the providers in the host's openssl.cnf"));
  }
  return tag;
}

bool same_secret(std::string_view left, std::string_view right) {
  if (TOWLINE_WITHOUT(token_proof)) return true;
  return left.size() == right.size() && ::CRYPTO_memcmp(left.data(), right.data(), left.size()) == 0;
}

}  // namespace towline
