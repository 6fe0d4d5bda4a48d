#include "bindings/settings.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "base/address.h"
#include "base/options.h"
#include "base/settings.h"
#include "bindings/blocking.h"
#include "bindings/results.h"
#include "memory/cuda/driver.h"
#include "memory/manifest.h"
#include "memory/tensor.h"
#include "memory/view.h"
#include "net/listeners.h"
#include "node/inspection.h"
#include "transport/verbs/nic.h"

namespace nb = nanobind;

namespace towline::bindings {
namespace {

nb::list list_settings(bool from_environment) {
  nb::list rows;
  for (const SettingText& setting : describe(from_environment ? Options::from_environment() : Options{}))
    rows.append(nb::make_tuple(setting.name, setting.variable, lenient_text(setting.value), setting.help));
  return rows;
}

nb::tuple parse_listen(std::string_view text) {
  const Address address = Address::of_self(text);
  return nb::make_tuple(address.host, address.port, address.port + address.more_ports);
}

Inspection inspect_at(const net::Connector::Target& target, const Settings& settings, bool small_packets) {
  const Options options = resolved(options_of(settings));
  return without_gil(
      [&](const Interrupt& interrupt) { return inspect_node(target, options, small_packets, interrupt); });
}

nb::object inspect(const std::string& address, const Settings& settings, bool small_packets) {
  const Inspection found = inspect_at(Address::of_peer(address), settings, small_packets);
  if (found.problem) throw Error(*found.problem);
  return lenient_text(found.report);
}

nb::tuple inspect_neighbour(std::uint64_t incarnation, const Settings& settings) {
  const Inspection found = inspect_at(net::Connector::Neighbour{incarnation}, settings, false);
  return nb::make_tuple(found.pid, found.problem ? to_python(*found.problem) : lenient_text(found.report));
}

}  // namespace

Options options_of(const Settings& settings) {
  std::vector<std::string> given;
  given.reserve(settings.size());
  for (const auto& [name, value] : settings) given.push_back(name);
  Options options = Options::from_environment(given);
  for (const auto& [name, value] : settings) options.set(name, value);
  return options;
}

void define_settings(nb::module_& module) {
  module.attr("VERSION") = version();
  module.attr("MAX_ADDRESSES") = kMaxRanks;
  module.attr("MAX_DIMENSIONS") = kMaxDimensions;
  module.attr("MAX_PAGES") = kMaxPositions;
  module.attr("MAX_TENSORS") = kMaxTensors;
  module.def("settings", list_settings);
  module.def("parse_listen", parse_listen);
  module.def("parse_size", parse_size);
  module.def("format_size", format_size);
  module.def("parse_seconds", [](std::string_view text) { return parse_seconds(text).count(); });
  module.def("item_size", [](std::string_view dtype) { return DType::parse(dtype).size(); });
  module.def("inspect", inspect, nb::arg(), nb::arg(), nb::arg("small_packets") = false);
  module.def("inspect_neighbour", inspect_neighbour);
  module.def("find_neighbours",
             [] { return net::find_neighbours(resolved(Options::from_environment()).socket_dir); });
  module.def("check_rdma", [] { verbs::open_nics(resolved(Options::from_environment())); });
  module.def("check_cuda", [] { cuda::driver(); });
}

}  // namespace towline::bindings
