// Streams with TLS, on real sockets.
#include <malloc.h>
#include <openssl/ssl.h>
#include <openssl/x509.h>

#include <algorithm>

#include "support.h"

namespace towline {
namespace {

// Cuts `bytes` into pieces of many sizes, empty ones included.
std::vector<iovec> random_pieces(std::span<char> bytes, Dice& dice) {
  std::vector<iovec> pieces;
  for (std::uint64_t count = 1 + dice.below(40); count > 0; --count) {
    const std::size_t size = std::min(bytes.size(), dice.below(std::uint64_t{1} << dice.below(19)));
    pieces.push_back({bytes.data(), size});
    bytes = bytes.subspan(size);
  }
  return pieces;
}

std::size_t send_bytes(net::Stream& stream, std::string_view bytes) {
  iovec piece = to_iovec(bytes);
  return stream.send_some({&piece, 1});
}

std::size_t receive_bytes(net::Stream& stream, std::span<char> bytes) {
  iovec piece{bytes.data(), bytes.size()};
  return stream.receive_some({&piece, 1});
}

// The records of `words`, taken off the socket before the far end's TLS has seen them.
std::string intercepted(StreamPair& ends, std::string_view words) {
  EXPECT_EQ(send_bytes(ends.near, words), words.size());
  std::string records(words.size() + 22, '\0');
  for (std::size_t at = 0; at < records.size();) {
    iovec rest{&records[at], records.size() - at};
    at += ends.far.socket().receive_some({&rest, 1});
  }
  return records;
}

void pass_on(StreamPair& ends, std::string_view records) {
  iovec piece = to_iovec(records);
  ASSERT_EQ(ends.near.socket().send_some({&piece, 1}), records.size());
  await_input(ends.far.fd());
}

TEST(Tls, CarriesAnyPiecesInOrderAndThroughChangesOfKey) {
  StreamPair ends(true, 50);
  std::vector<char> sent = pattern(12 * kMiB);
  std::vector<char> landed(sent.size());
  Dice dice(1);
  for (std::size_t out = 0, in = 0; in < landed.size();) {
    for (std::uint64_t calls = dice.below(50); calls > 0; --calls) {
      std::vector<iovec> pieces = random_pieces(std::span(sent).subspan(out), dice);
      out += ends.near.send_some(pieces);
    }
    for (std::uint64_t calls = dice.below(30); calls > 0; --calls) {
      std::vector<iovec> pieces = random_pieces(std::span(landed).subspan(in), dice);
      in += ends.far.receive_some(pieces);
    }
  }
  EXPECT_TRUE(landed == sent);
}

TEST(Tls, SaysWhetherItHasInputThatTheSocketDoesNotShow) {
  StreamPair ends(true);
  const std::string first = intercepted(ends, "first");
  const std::string second = intercepted(ends, "second");
  pass_on(ends, first + second.substr(0, 9));
  std::array<char, 16> bytes{};
  EXPECT_EQ(receive_bytes(ends.far, std::span(bytes).first(2)), 2U);
  EXPECT_TRUE(ends.far.has_input());
  EXPECT_EQ(receive_bytes(ends.far, std::span(bytes).first(3)), 3U);
  EXPECT_FALSE(ends.far.has_input());
  EXPECT_EQ(receive_bytes(ends.far, bytes), 0U);
  pass_on(ends, second.substr(9));
  EXPECT_EQ(std::string_view(bytes.data(), receive_bytes(ends.far, bytes)), "second");
  EXPECT_FALSE(ends.far.has_input());
}

TEST(Tls, KeepsNoPointerToWhatItHasTaken) {
  StreamPair ends(true);
  std::string bytes;
  std::size_t taken = 0;
  while (!ends.near.has_output()) {
    taken += send_bytes(ends.near, bytes.assign(kMiB, 'a'));
    bytes.assign(kMiB, 'b');
  }
  while (taken > 0) {
    ends.near.flush();
    const std::size_t count = receive_bytes(ends.far, bytes);
    ASSERT_EQ(std::string_view(bytes).substr(0, count).find_first_not_of('a'), std::string_view::npos);
    taken -= count;
  }
  EXPECT_FALSE(ends.near.has_output() || ends.far.has_input());
}

TEST(Tls, NoByteOfAnAlteredRecordIsHandedOver) {
  const std::string words = "a private prompt";
  // Each byte after the header.
  for (std::size_t at = 5; at < words.size() + 22; ++at) {
    StreamPair ends(true);
    const std::string sound = intercepted(ends, "sound");
    std::string altered = intercepted(ends, words);
    ASSERT_EQ(altered.find("private"), std::string::npos);
    altered[at] ^= 1;
    pass_on(ends, sound + altered);
    std::string landed(64, '.');
    EXPECT_EQ(receive_bytes(ends.far, landed), 5U);
    EXPECT_TRUE(ends.far.has_input());
    EXPECT_TRUE(fails_with(Code::kPeerLost, "altered", [&] { receive_bytes(ends.far, landed); }));
    EXPECT_EQ(landed, "sound" + std::string(59, '.'));
  }
}

TEST(Tls, ARecordCannotBeRepeatedOrLeftOut) {
  for (const bool repeats : {true, false}) {
    StreamPair ends(true);
    const std::array records{intercepted(ends, "1"), intercepted(ends, "2"), intercepted(ends, "3")};
    pass_on(ends, records[0] + records[repeats ? 0 : 2]);
    std::array<char, 8> landed{};
    EXPECT_EQ(receive_bytes(ends.far, landed), 1U);
    EXPECT_TRUE(fails_with(Code::kPeerLost, "TLS has failed", [&] { receive_bytes(ends.far, landed); }));
  }
}

TEST(Tls, AnotherKeyEndsTheHandshake) {
  StreamPair ends(false);
  ends.near.encrypt({.is_client = true, .key = "one key"});
  ends.far.encrypt({.key = "another key"});
  EXPECT_FALSE(ends.near.shake_hands());
  await_input(ends.far.fd());
  EXPECT_TRUE(fails_with(Code::kPeerLost, "TLS has failed", [&] { ends.far.shake_hands(); }));
}

TEST(Tls, ACertificateDoesNotStandInForTheKey) {
  const auto owned = []<class T>(T* object, void (*release)(T*)) {
    return std::shared_ptr<T>(object, release);
  };
  const auto generator = owned(::EVP_PKEY_CTX_new_id(EVP_PKEY_EC, nullptr), ::EVP_PKEY_CTX_free);
  ::EVP_PKEY_keygen_init(generator.get());
  EVP_PKEY_CTX_set_ec_paramgen_curve_nid(generator.get(), NID_X9_62_prime256v1);
  EVP_PKEY* made = nullptr;
  ASSERT_EQ(::EVP_PKEY_keygen(generator.get(), &made), 1);
  const auto key = owned(made, ::EVP_PKEY_free);
  const auto certificate = owned(::X509_new(), ::X509_free);
  ::X509_gmtime_adj(::X509_getm_notBefore(certificate.get()), 0);
  ::X509_gmtime_adj(::X509_getm_notAfter(certificate.get()), 60);
  ::X509_set_pubkey(certificate.get(), key.get());
  ::X509_sign(certificate.get(), key.get(), ::EVP_sha256());
  const auto context = owned(::SSL_CTX_new(::TLS_server_method()), ::SSL_CTX_free);
  const auto server = owned(::SSL_new(context.get()), ::SSL_free);
  ASSERT_EQ(
      ::SSL_use_certificate(server.get(), certificate.get()) + ::SSL_use_PrivateKey(server.get(), key.get()),
      2);

  StreamPair ends(false);
  ::SSL_set_fd(server.get(), ends.far.fd());
  ends.near.encrypt({.is_client = true, .key = "the key"});
  EXPECT_TRUE(fails_with(Code::kPeerLost, "has not used the token's key", [&] {
    while (!ends.near.shake_hands()) ::SSL_accept(server.get());
  }));
}

TEST(Tls, StreamsThatAreIdleOrStalledHoldLittleMemory) {
  constexpr std::size_t kPairs = 20;
  const auto allocated = [] { return ::mallinfo2().uordblks + ::mallinfo2().hblkhd; };
  std::string bytes(kMiB, 'a');
  const auto used_pair = [&] {
    StreamPair ends(true);
    for (std::size_t left = send_bytes(ends.near, bytes); left > 0; ends.near.flush())
      left -= receive_bytes(ends.far, bytes);
    return ends;
  };
  used_pair();
  const std::size_t before = allocated();
  std::vector<StreamPair> pairs;
  while (pairs.size() < kPairs) pairs.push_back(used_pair());
  EXPECT_LE(allocated(), before + 2 * kPairs * 24 * kKiB);
  const std::size_t idle = allocated();
  for (StreamPair& ends : pairs) {
    while (!ends.near.has_output()) send_bytes(ends.near, bytes);
  }
  EXPECT_LE(allocated(), idle + kPairs * 64 * kKiB);
}

}  // namespace
}  // namespace towline
