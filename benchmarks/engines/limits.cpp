// Bare ways to move pieces of memory, which bound what an engine can do. limits_probe.py loads this.
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

namespace {

constexpr size_t kMaxVectors = 1024;
constexpr int kPipeBytes = 1 << 20;
constexpr size_t kSmallBytes = 4096;

struct Piece {
  size_t source;
  size_t destination;
  size_t size;
};

// The pieces of one thread or stream.
struct Share {
  std::vector<iovec> from;
  std::vector<iovec> to;
};

using Jobs = std::vector<std::function<void()>>;

// The process is a worker of the benchmark, which reports its last words.
template <typename Result>
Result must(Result result, const char* call) {
  if (result < 0) {
    std::perror(call);
    std::_Exit(1);
  }
  return result;
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(must(number, "opening a descriptor")) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }
  operator int() const { return number_; }

 private:
  int number_;
};

int accept_from(int client) {
  const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* name = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  must(bind(listener, name, length), "bind");
  must(listen(listener, 1), "listen");
  must(getsockname(listener, name, &length), "getsockname");
  must(connect(client, name, length), "connect");
  return accept(listener, nullptr, nullptr);
}

struct Connection {
  Connection() {
    const int on = 1;
    for (const int end : {int{reader}, int{writer}}) {
      must(setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
    }
  }

  Descriptor reader{socket(AF_INET, SOCK_STREAM, 0)};
  Descriptor writer{accept_from(reader)};
};

// Waits without sleeping. After `patience` tries it yields, in case the other thread needs this core.
template <typename Condition>
void spin_until(int patience, Condition is_done) {
  for (int tries = 0; !is_done();) {
    if (tries < patience) {
      ++tries;
    } else {
      sched_yield();
    }
  }
}

// Runs each job on a thread of its own. Starting the threads is not timed.
double seconds_of(const Jobs& jobs) {
  using Clock = std::chrono::steady_clock;
  std::atomic<size_t> waiting = jobs.size();
  std::vector<Clock::time_point> starts(jobs.size());
  std::vector<Clock::time_point> ends(jobs.size());
  std::vector<std::jthread> threads;
  threads.reserve(jobs.size());
  for (size_t index = 0; index < jobs.size(); ++index) {
    threads.emplace_back([&, index] {
      --waiting;
      spin_until(0, [&] { return waiting == 0; });
      starts[index] = Clock::now();
      jobs[index]();
      ends[index] = Clock::now();
    });
  }
  threads.clear();
  return std::chrono::duration<double>(std::ranges::max(ends) - std::ranges::min(starts)).count();
}

void consume(std::span<iovec>& vectors, size_t bytes) {
  while (!vectors.empty() && bytes >= vectors.front().iov_len) {
    bytes -= vectors.front().iov_len;
    vectors = vectors.subspan(1);
  }
  if (bytes > 0) {
    vectors.front() = {static_cast<char*>(vectors.front().iov_base) + bytes, vectors.front().iov_len - bytes};
  }
}

// Calls `move`, which returns the bytes that it took, until no vectors are left.
template <typename Move>
void drain(std::span<iovec> vectors, const char* call, Move move) {
  while (!vectors.empty()) {
    consume(vectors, must(move(vectors.data(), std::min(vectors.size(), kMaxVectors)), call));
  }
}

void plain_copy(void* to, const void* from, size_t size) { std::memcpy(to, from, size); }

#ifdef __x86_64__
// `to` is aligned to a page.
__attribute__((target("avx2"))) void avx2_copy(void* to, const void* from, size_t size) {
  auto* out = static_cast<__m256i*>(to);
  const auto* in = static_cast<const __m256i*>(from);
  for (; size >= sizeof(__m256i); size -= sizeof(__m256i)) {
    _mm256_stream_si256(out++, _mm256_loadu_si256(in++));
  }
  std::memcpy(out, in, size);
}
#endif

void copy(const Share& share, [[maybe_unused]] bool streams) {
  auto* kernel = plain_copy;
#ifdef __x86_64__
  if (streams && __builtin_cpu_supports("avx2")) kernel = avx2_copy;
#endif
  for (size_t index = 0; index < share.to.size(); ++index) {
    kernel(share.to[index].iov_base, share.from[index].iov_base, share.to[index].iov_len);
  }
#ifdef __x86_64__
  _mm_sfence();
#endif
}

void read_process(Share& share) {
  const pid_t self = getpid();
  std::span<iovec> from = share.from;
  drain(share.to, "process_vm_readv", [&](iovec* to, size_t count) {
    const ssize_t moved = process_vm_readv(self, to, count, from.data(), count, 0);
    if (moved > 0) consume(from, moved);
    return moved;
  });
}

void receive_all(int socket, Share& share) {
  drain(share.to, "recvmsg", [&](iovec* to, size_t count) {
    msghdr message{};
    message.msg_iov = to;
    message.msg_iovlen = count;
    return recvmsg(socket, &message, MSG_WAITALL);
  });
}

void send_all(int socket, Share& share) {
  drain(share.from, "writev",
        [&](iovec* from, size_t count) { return writev(socket, from, static_cast<int>(count)); });
}

// Lends the pages to the socket, so that only the receiver copies.
void splice_all(int socket, Share& share) {
  std::array<int, 2> ends{};
  must(pipe(ends.data()), "pipe");
  const Descriptor out(ends[0]);
  const Descriptor in(ends[1]);
  fcntl(in, F_SETPIPE_SZ, kPipeBytes);  // If it is refused, the pipe is only smaller.
  drain(share.from, "vmsplice", [&](iovec* from, size_t count) {
    const ssize_t lent = vmsplice(in, from, std::min(count, kPipeBytes / kSmallBytes), 0);
    for (ssize_t left = lent; left > 0;)
      left -= must(splice(out, nullptr, socket, nullptr, left, 0), "splice");
    return lent;
  });
}

void poll_socket(int socket, void* to, size_t size) {
  size_t received = 0;
  spin_until(200, [&] {
    const ssize_t count = recv(socket, static_cast<char*>(to) + received, size - received, MSG_DONTWAIT);
    if (count >= 0 || errno != EAGAIN) received += must(count, "recv");
    return received == size;
  });
}

// Each piece is asked for by its number, once the one before has arrived.
double round_trips_by_tcp(const Share& share) {
  const Connection connection;
  const auto ask = [&] {
    for (size_t index = 0; index < share.to.size(); ++index) {
      must(send(connection.reader, &index, sizeof index, 0), "send");
      poll_socket(connection.reader, share.to[index].iov_base, share.to[index].iov_len);
    }
  };
  const auto answer = [&] {
    for (size_t left = share.from.size(), index = 0; left > 0; --left) {
      poll_socket(connection.writer, &index, sizeof index);
      must(send(connection.writer, share.from[index].iov_base, share.from[index].iov_len, 0), "send");
    }
  };
  return seconds_of({ask, answer});
}

// As between two processes, each piece is copied into a slot that both see, and out of it.
double round_trips_by_memory(const Share& share) {
  constexpr int kPatience = 50'000;
  alignas(128) std::atomic<size_t> asked = 0;
  alignas(128) std::atomic<size_t> answered = 0;
  alignas(128) std::array<char, kSmallBytes> slot{};
  const auto ask = [&] {
    for (size_t index = 0; index < share.to.size(); ++index) {
      asked.store(index + 1, std::memory_order_release);
      spin_until(kPatience, [&] { return answered > index; });
      std::memcpy(share.to[index].iov_base, slot.data(), std::min(share.to[index].iov_len, slot.size()));
    }
  };
  const auto answer = [&] {
    for (size_t index = 0; index < share.from.size(); ++index) {
      spin_until(kPatience, [&] { return asked > index; });
      std::memcpy(slot.data(), share.from[index].iov_base, std::min(share.from[index].iov_len, slot.size()));
      answered.store(index + 1, std::memory_order_release);
    }
  };
  return seconds_of({ask, answer});
}

}  // namespace

// The seconds that the method `name` takes for the pieces, which `threads` threads or streams take in turn.
extern "C" double limit_seconds(const char* name, size_t threads, char* source, char* destination,
                                const Piece* pieces, size_t count) {
  std::vector<Share> shares(threads);
  for (size_t index = 0; index < count; ++index) {
    const Piece& piece = pieces[index];
    shares[index % threads].from.push_back({source + piece.source, piece.size});
    shares[index % threads].to.push_back({destination + piece.destination, piece.size});
  }
  const std::string_view method = name;
  if (method == "polled TCP") return round_trips_by_tcp(shares[0]);
  if (method == "polled memory") return round_trips_by_memory(shares[0]);

  std::deque<Connection> connections;
  Jobs jobs;
  for (Share& share : shares) {
    if (method == "send" || method == "splice") {
      const Connection& connection = connections.emplace_back();
      jobs.emplace_back([&] { receive_all(connection.reader, share); });
      jobs.emplace_back([&] { (method == "send" ? send_all : splice_all)(connection.writer, share); });
    } else if (method == "process_vm_readv") {
      jobs.emplace_back([&] { read_process(share); });
    } else {
      jobs.emplace_back([&] { copy(share, method == "streaming stores"); });
    }
  }
  return seconds_of(jobs);
}
