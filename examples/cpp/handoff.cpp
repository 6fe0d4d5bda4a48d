// Moves tensors between two processes: `handoff send | handoff receive`.
// The pipe carries only the sender's address.

#include <towline/towline.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace {

constexpr std::int64_t kTokens = 1024;
constexpr std::int64_t kWidth = 256;
constexpr std::int64_t kElements = kTokens * kWidth;
// The sender gives up after this long if the receiver never comes.
constexpr towline::Seconds kPatience{30};

towline::Options node_options() {
  towline::Options options = towline::Options::from_environment();
  options.set("pool", "16 MiB");
  return options;
}

template <typename Element>
std::span<Element> elements(const towline::Tensor& tensor) {
  return {static_cast<Element*>(tensor.data), tensor.nbytes() / sizeof(Element)};
}

// Stands in for a model: each element is one more than the last.
template <typename Element>
void fill(std::span<Element> elements, Element first) {
  std::iota(elements.begin(), elements.end(), first);
}

template <typename Element>
void check(const towline::Tensor& tensor, std::size_t count, Element first) {
  std::vector<Element> expected(count);
  fill<Element>(expected, first);
  if (!std::ranges::equal(elements<Element>(tensor), expected)) {
    throw std::runtime_error("the bytes differ from those that were sent");
  }
}

// A tensor with no owner: `memory` must outlive the operation that uses it.
towline::Tensor view(std::vector<float>& memory, const std::string& name) {
  return {.data = memory.data(),
          .dtype = towline::DType::parse("float32"),
          .shape = {kTokens, kWidth},
          .name = name};
}

void send() {
  // Declared before the node, so that they outlive its operations even if an exception is thrown.
  std::vector<float> keys(kElements);
  std::vector<float> values(kElements);
  fill<float>(keys, 0);
  fill<float>(values, kElements);

  towline::Node node(node_options());
  std::cout << node.address() << '\n' << std::flush;

  // A tensor from `empty` is already in the pool, where a receiver on this machine can map it.
  const towline::Tensor tokens = node.empty({kTokens}, towline::DType::parse("int32"));
  fill(elements<std::int32_t>(tokens), 1);

  const towline::PutOptions in_place{.ttl = kPatience, .copy = false};
  const towline::Op tokens_read = node.put("tokens", {.tensors = {tokens}}, in_place);
  const towline::Op cache_read =
      node.put("cache", {.tensors = {view(keys, "keys"), view(values, "values")}}, in_place);

  // Once an operation has ended, its memory is free to change.
  tokens_read.result();
  cache_read.result();
}

void receive() {
  std::string address;
  if (!std::getline(std::cin, address)) throw std::runtime_error("no address came on standard input");

  std::vector<float> keys(kElements);
  std::vector<float> values(kElements);
  towline::Node node(node_options());

  // Without `out`, tensors land in the pool, and their room returns when the last copy is gone.
  const towline::Item tokens = node.get(address, "tokens");
  check<std::int32_t>(tokens.tensors.at(0), kTokens, 1);

  try {
    node.get(address, "adapter", {.timeout = towline::Seconds{0}});
  } catch (const towline::Error& error) {
    if (error.code() != towline::Code::kNotFound) throw;
    std::cout << "going on without an adapter: " << error.what() << '\n';
  }

  // With `out`, they land in the caller's memory, matched by name.
  const std::vector out{view(keys, "keys"), view(values, "values")};
  node.get(address, "cache", {.out = out});
  check<float>(out[0], kElements, 0);
  check<float>(out[1], kElements, kElements);

  for (const auto& [transport, bytes] : node.stats().bytes_received) {
    if (bytes > 0) std::cout << "received and checked " << bytes << " bytes over " << transport << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view role = argc == 2 ? argv[1] : "";
  if (role != "send" && role != "receive") {
    std::cerr << "usage: handoff send | handoff receive\n";
    return 2;
  }
  try {
    role == "send" ? send() : receive();
    return 0;
  } catch (const towline::Error& error) {
    std::cerr << towline::name(error.code()) << ": " << error.what() << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
