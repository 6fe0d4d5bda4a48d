#include "base/crypto.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>

#include <cstring>

#include "base/error.h"

namespace towline {

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  if (::RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(count)) != 1) {
    fail(Code::kUnavailable, "OpenSSL cannot give random numbers");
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
  if (::HMAC(::EVP_sha256(), stored.data(), static_cast<int>(stored.size()),
             reinterpret_cast<const unsigned char*>(message.data()), message.size(),
             reinterpret_cast<unsigned char*>(mac.data()), nullptr) == nullptr) {
    fail(Code::kUnavailable, "OpenSSL cannot compute HMAC-SHA256");
  }
  return mac;
}

bool same_secret(std::string_view left, std::string_view right) {
  return left.size() == right.size() && ::CRYPTO_memcmp(left.data(), right.data(), left.size()) == 0;
}

}  // namespace towline
