#include "bindings/results.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings/tensors.h"

namespace nb = nanobind;

namespace towline::bindings {
namespace {

nb::object optional_text(const std::string& text) { return text.empty() ? nb::none() : lenient_text(text); }

}  // namespace

nb::object lenient_text(std::string_view text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

nb::handle error_classes() {
  static const nb::handle errors = nb::module_::import_("towline._errors").release();
  return errors;
}

nb::object to_python(const Error& error) {
  // Python's class puts the hint back, at the end.
  std::string detail = error.what();
  if (const auto at = detail.rfind("; " + error.hint()); !error.hint().empty() && at != std::string::npos)
    detail.erase(at, error.hint().size() + 2);
  const bool is_the_end = error.code() == Code::kNotFound && error.reason() == Reason::kStreamEnded;
  return error_classes().attr(lenient_text(is_the_end ? "EndOfStream" : name(error.code())))(
      lenient_text(detail), nb::arg("reason") = name(error.reason()),
      nb::arg("peer") = optional_text(error.peer()), nb::arg("hint") = optional_text(error.hint()));
}

nb::tuple to_python(Item item, bool with_tensors) {
  nb::dict tensors;
  if (!with_tensors) item.tensors.clear();
  for (Tensor& tensor : item.tensors) {
    const nb::object name = lenient_text(tensor.name);
    tensors[name] = export_tensor(std::move(tensor));
  }
  return nb::make_tuple(nb::bytes(item.metadata.data(), item.metadata.size()), tensors);
}

nb::tuple to_python(const Event& event) {
  return nb::make_tuple(name(event.kind), lenient_text(event.address), optional_text(event.key),
                        optional_text(event.group), optional_text(event.content),
                        event.error ? to_python(*event.error) : nb::none());
}

nb::dict to_python(const std::vector<RankResult>& ranks) {
  nb::dict results;
  for (const RankResult& rank : ranks) {
    results[lenient_text(rank.address)] =
        rank.error ? to_python(*rank.error) : nb::str(rank.copied ? "copied" : "shared");
  }
  return results;
}

}  // namespace towline::bindings
