#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>

#include "base/safeguard.h"

namespace towline::net {
namespace {

constexpr std::size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// A header, a type and a tag.
constexpr std::size_t kSealedBytes = kRecordBytes + 22;
// Enough to make a system call cheap. Each call allocates its batch, and from 128 KiB malloc may map pages.
constexpr std::size_t kBatchRecords = 7;
constexpr std::string_view kIdentity = "towline";

// OpenSSL would else take its locks as the thread ends, which might be in the middle of a fork.
struct ThreadEnd {
  ~ThreadEnd() {
    const auto no_fork = hold_off_forks();
    ::OPENSSL_thread_stop();
  }
};

std::size_t bytes_in(std::span<const iovec> pieces, std::size_t most) {
  std::size_t bytes = 0;
  for (auto piece = pieces.begin(); piece != pieces.end() && bytes < most; ++piece) bytes += piece->iov_len;
  return std::min(bytes, most);
}

// The host shares the thread's queue of errors, so nothing is left in it.
std::string openssl_says() {
  const char* const text = ::ERR_reason_error_string(::ERR_peek_last_error());
  ::ERR_clear_error();
  return text != nullptr ? text : "OpenSSL gives no cause";
}

void check_start(bool has_worked) {
  if (!has_worked)
    fail(Code::kUnavailable, Reason::kEncryption, "OpenSSL cannot start TLS: ", openssl_says());
}

}  // namespace

// What all connections share. It is never destroyed, as threads may outlive the destructors of statics.
struct Tls::Library {
  static const Library& get() {
    static const Library kLibrary;
    return kLibrary;
  }

  // The host's openssl.cnf has had its say in SSL_CTX_new, so all that it could have set is set again.
  Library() {
    check_start(context != nullptr && method != nullptr &&
                SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
                ::SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
                SSL_CTX_set1_groups_list(context, "P-256") == 1 &&
                SSL_CTX_set1_sigalgs_list(context, "ECDSA+SHA256") == 1);
    ::SSL_CTX_clear_options(context, ::SSL_CTX_get_options(context));
    ::SSL_CTX_set_security_level(context, 2);
    ::SSL_CTX_set_verify(context, SSL_VERIFY_NONE, nullptr);
    ::SSL_CTX_set_block_padding(context, 0);
    ::SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
    ::SSL_CTX_set_psk_client_callback(context, name_key);
    ::SSL_CTX_set_psk_server_callback(context, give_key);
    ::BIO_meth_set_read(method, read);
    ::BIO_meth_set_write(method, write);
    ::BIO_meth_set_ctrl(method, [](BIO*, int what, long, void*) { return what == BIO_CTRL_FLUSH ? 1L : 0L; });
    ::ERR_clear_error();
  }

  static Tls& owner_of(BIO* bio) { return *static_cast<Tls*>(::BIO_get_data(bio)); }

  static unsigned give_key(SSL* ssl, const char* /*identity*/, unsigned char* key, unsigned room) {
    return static_cast<unsigned>(
        owner_of(::SSL_get_rbio(ssl)).settings_.key.copy(reinterpret_cast<char*>(key), room));
  }

  static unsigned name_key(SSL* ssl, const char* /*hint*/, char* identity, unsigned identity_room,
                           unsigned char* key, unsigned room) {
    identity[kIdentity.copy(identity, identity_room - 1)] = '\0';
    return give_key(ssl, identity, key, room);
  }

  static int read(BIO* bio, char* bytes, int room) {
    Tls& tls = owner_of(bio);
    const std::size_t count = tls.input_.copy(bytes, static_cast<std::size_t>(room));
    tls.input_.remove_prefix(count);
    tls.lacks_input_ = count == 0;
    tls.lacks_input_ ? BIO_set_retry_read(bio) : BIO_clear_retry_flags(bio);
    return tls.lacks_input_ ? -1 : static_cast<int>(count);
  }

  static int write(BIO* bio, const char* bytes, int count) {
    BIO_clear_retry_flags(bio);
    return attempt([&] { owner_of(bio).unsent_.append(bytes, static_cast<std::size_t>(count)); }) ? -1
                                                                                                  : count;
  }

  SSL_CTX* context = ::SSL_CTX_new(::TLS_method());
  BIO_METHOD* method = ::BIO_meth_new(BIO_TYPE_SOURCE_SINK, "towline");
};

void Tls::prepare() {
  const auto no_fork = hold_off_forks();
  Library::get();
}

Tls::Tls(Settings settings) : settings_(std::move(settings)), ssl_(nullptr, ::SSL_free) {
  const auto no_fork = hold_off_forks();
  ssl_.reset(::SSL_new(Library::get().context));
  BIO* const bio = ssl_ ? ::BIO_new(Library::get().method) : nullptr;
  check_start(bio != nullptr);
  ::BIO_set_data(bio, this);
  ::BIO_set_init(bio, 1);
  ::SSL_set_bio(ssl_.get(), bio, bio);
  settings_.is_client ? ::SSL_set_connect_state(ssl_.get()) : ::SSL_set_accept_state(ssl_.get());
}

// Each flight has a few hundred bytes, which a new socket takes at once.
bool Tls::shake_hands(const Socket& socket) {
  thread_local const ThreadEnd kThreadEnd;
  if (input_.empty()) read_socket(socket, 0);
  const auto no_fork = hold_off_forks();
  const bool is_done = has_succeeded(::SSL_do_handshake(ssl_.get()));
  keep_input();
  if (failure_) throw Error(*failure_);
  // Without the key, a server can still end a handshake by showing any certificate.
  if (is_done && ::SSL_session_reused(ssl_.get()) != 1 && !TOWLINE_WITHOUT(pre_shared_key_check))
    fail(Code::kPeerLost, Reason::kEncryption, "TLS has failed: the other end has not used the token's key");
  if (!flush(socket))
    fail(Code::kPeerLost, Reason::kConnectionLost, "the socket has no room for a handshake");
  return is_done;
}

std::size_t Tls::send_some(const Socket& socket, std::span<const iovec> pieces, int flags) {
  if (!flush(socket)) return 0;
  std::size_t total = bytes_in(pieces, kBatchRecords * kRecordBytes);
  // What the socket does not take has to be kept, perhaps for each of a thousand stalled peers.
  if (total > kRecordBytes) total = std::min(total, (socket.send_room() / kSealedBytes + 1) * kRecordBytes);
  if (total == 0) return 0;

  std::string_view piece;
  auto take = [&, next = pieces.begin()](std::size_t most) mutable {
    for (; piece.empty(); ++next) piece = {static_cast<const char*>(next->iov_base), next->iov_len};
    return std::exchange(piece, piece.substr(std::min(most, piece.size()))).substr(0, most);
  };
  unsent_.reserve(total + kBatchRecords * (kSealedBytes - kRecordBytes));
  std::array<char, kRecordBytes> packed;
  for (std::size_t done = 0; done < total; done += kRecordBytes) {
    const std::size_t size = std::min(total - done, kRecordBytes);
    std::string_view record = take(size);
    if (record.size() < size) {
      for (std::size_t at = record.copy(packed.data(), size); at < size;)
        at += take(size - at).copy(&packed[at], size);
      record = {packed.data(), size};
    }
    seal(record);
  }
  flush(socket, flags);
  return total;
}

void Tls::seal(std::string_view record) {
  if (++records_ % settings_.records_per_key == 0) {
    const auto no_fork = hold_off_forks();
    has_succeeded(::SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED)) &&
        has_succeeded(::SSL_do_handshake(ssl_.get()));
  }
  if (!failure_) has_succeeded(::SSL_write(ssl_.get(), record.data(), static_cast<int>(record.size())));
  if (failure_) throw Error(*failure_);
}

bool Tls::flush(const Socket& socket, int flags) {
  if (unsent_.empty()) return true;
  const std::string batch = std::exchange(unsent_, {});
  iovec whole = to_iovec(batch);
  unsent_.assign(batch, socket.send_some({&whole, 1}, flags));
  return unsent_.empty();
}

bool Tls::has_input() const { return failure_ || !input_.empty() || ::SSL_pending(ssl_.get()) > 0; }

std::size_t Tls::receive_some(const Socket& socket, std::span<const iovec> pieces) {
  std::size_t stored = open_into(pieces);
  if (stored == 0 && !has_input()) {
    read_socket(socket, bytes_in(pieces, (kBatchRecords - 1) * kRecordBytes));
    stored = open_into(pieces);
  }
  // So that the start of a record does not count as input.
  if (char next = 0; !failure_ && !input_.empty()) has_succeeded(::SSL_peek(ssl_.get(), &next, 1));
  keep_input();
  if (stored == 0 && failure_) throw Error(*failure_);
  return stored;
}

// Reads little more than is wanted, as the rest has to be kept.
void Tls::read_socket(const Socket& socket, std::size_t wanted) {
  const std::size_t size = (wanted / kRecordBytes + 1) * kSealedBytes;
  batch_ = std::make_unique_for_overwrite<char[]>(size);
  batch_bytes_ = size;
  iovec room{batch_.get(), size};
  input_ = {batch_.get(), socket.receive_some({&room, 1})};
}

std::size_t Tls::open_into(std::span<const iovec> pieces) {
  std::size_t stored = 0;
  for (const iovec& piece : pieces) {
    for (std::size_t at = 0, count = 0; at < piece.iov_len; at += count, stored += count) {
      char* const place = static_cast<char*>(piece.iov_base) + at;
      if (failure_ || !has_input()) return stored;
      if (!has_succeeded(::SSL_read_ex(ssl_.get(), place, piece.iov_len - at, &count))) return stored;
    }
  }
  return stored;
}

// Gives the batch back, but for what is left of it.
void Tls::keep_input() {
  if (2 * input_.size() >= batch_bytes_) return;
  auto rest = input_.empty() ? nullptr : std::make_unique_for_overwrite<char[]>(input_.size());
  batch_bytes_ = input_.copy(rest.get(), input_.size());
  batch_ = std::move(rest);
  input_ = {batch_.get(), batch_bytes_};
}

bool Tls::has_succeeded(int result) {
  if (std::exchange(lacks_input_, false) || result > 0) return result > 0;
  // A record has been lost either way, so the connection cannot go on.
  if (ERR_GET_REASON(::ERR_peek_error()) == ERR_R_MALLOC_FAILURE) {
    failure_ = make_error(Code::kPeerLost, Reason::kOutOfResources, "TLS has found no memory (",
                          openssl_says(), ")");
  } else {
    failure_ = make_error(Code::kPeerLost, Reason::kEncryption, "TLS has failed (", openssl_says(), ")",
                          hint("something between the two nodes may have altered their traffic"));
  }
  return false;
}

}  // namespace towline::net
