#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace towline {

std::string random_bytes(std::size_t count);
/// Never zero.
std::uint64_t random_id();

std::string hmac_sha256(std::string_view key, std::string_view message);
/// The first 8 bytes of AES-128-GMAC, with a key and an IV that are zeros but for the key's first 8 bytes.
std::uint64_t gmac(std::uint64_t key, std::string_view message);

/// Takes the same time wherever the two differ.
bool same_secret(std::string_view left, std::string_view right);

}  // namespace towline
