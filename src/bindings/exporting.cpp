#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "base/backoff.h"
#include "base/options.h"
#include "base/per_process.h"
#include "base/text.h"
#include "base/threads.h"
#include "bindings/blocking.h"
#include "bindings/dlpack.h"
#include "bindings/tensors.h"
#include "memory/copy.h"
#include "memory/cuda/ordering.h"
#include "memory/pool_mappings.h"
#include "memory/region.h"
#include "memory/tensor.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace towline::bindings {
namespace {

using Pair = std::pair<int, int>;

Range bytes_of(const Tensor& tensor) {
  return {reinterpret_cast<std::uint64_t>(tensor.data), tensor.nbytes()};
}

Tensor in_view(Tensor tensor, const std::shared_ptr<char>& view) {
  tensor.data = view.get();
  tensor.owner = view;
  return tensor;
}

// Throws kUnavailable if a fork has left its memory behind.
Tensor present(Tensor tensor) {
  if (pool_mappings::has_lost_memory() && tensor.device == kHost && !is_accessible(bytes_of(tensor), false)) {
    fail(Code::kUnavailable,
         "the tensor belongs to the parent of this forked process, and was too large to come along; copy it "
         "before the fork");
  }
  return tensor;
}

// The memory that Python's views of a tensor may use.
Tensor viewed(PythonTensor& self) {
  const Tensor& tensor = self.tensor;
  if (!tensor.read_only || tensor.device != kHost) return present(tensor);
  if (!self.private_view)
    self.private_view = pool_mappings::private_view(bytes_of(present(tensor)), tensor.owner);
  return present(in_view(tensor, self.private_view));
}

// A type that `struct` lacks, such as bfloat16, gets a format that nobody reads as numbers. NumPy's error
// quotes it. A memoryview can still be hashed, written or cast to bytes.
const char* format_of(DType dtype) {
  static constexpr std::array kSigned = {"b", "h", "i", "l"};
  static constexpr std::array kUnsigned = {"B", "H", "I", "L"};
  static constexpr std::array kFloats = {"", "e", "f", "d"};
  const auto width = static_cast<std::size_t>(std::countr_zero(dtype.size()));
  if (dtype.code == 5 && dtype.bits >= 64) return dtype.bits == 64 ? "Zf" : "Zd";
  if (dtype.code == 6) return "?";
  if (dtype.code > 2) return "[use-Tensor.numpy()-for-this-dtype]";
  return (dtype.code == 0 ? kSigned : (dtype.code == 2 ? kFloats : kUnsigned))[width];
}

// Who asks for no format wants bytes, as hashes and files do. But torch.asarray takes them for float32. It
// asks for writable bytes, and then for read-only ones while the first refusal is still pending.
bool may_mistake_bytes(int flags) {
  return (flags & PyBUF_FORMAT) == 0 && ((flags & PyBUF_WRITABLE) != 0 || PyErr_Occurred() != nullptr);
}

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  const auto refuse = [](const char* why) {
    PyErr_SetString(PyExc_BufferError, why);
    return -1;
  };
  if (!nb::inst_ready(self)) return refuse("a Tensor comes from Node.empty or Node.get");
  PythonTensor& held = *nb::inst_ptr<PythonTensor>(self);
  Tensor& tensor = held.tensor;
  if (tensor.device != kHost) return refuse("the tensor is on a GPU; use torch(), DLPack or bytes()");
  if (may_mistake_bytes(flags))
    return refuse("this would drop the Tensor's dtype; use its torch() or numpy(), or a memoryview of it");
  const bool has_one_order =
      tensor.nbytes() == 0 || std::ranges::count_if(tensor.shape, [](auto extent) { return extent > 1; }) < 2;
  if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS && !has_one_order)
    return refuse("a Tensor is row-major");
  void* data = nullptr;
  if (const Outcome problem = attempt([&] { data = viewed(held).data; })) return refuse(problem->what());
  if (PyBuffer_FillInfo(view, self, data, static_cast<Py_ssize_t>(tensor.nbytes()), tensor.read_only ? 1 : 0,
                        flags) != 0) {
    return -1;
  }
  if ((flags & PyBUF_ND) == 0) return 0;
  view->itemsize = static_cast<Py_ssize_t>(tensor.dtype.size());
  view->ndim = static_cast<int>(tensor.shape.size());
  view->shape = tensor.shape.data();
  if (view->strides != nullptr) view->strides = tensor.strides.data();
  if (view->format != nullptr) view->format = const_cast<char*>(format_of(tensor.dtype));
  return 0;
}

Pair dlpack_device(const Tensor& tensor) {
  return tensor.device == kHost ? Pair(dlpack::kCpu, 0) : Pair(dlpack::kCuda, tensor.device);
}

/// The tensors on GPUs that other libraries have taken, by their addresses.
struct TakenTensors {
  std::mutex mutex;
  std::multimap<const void*, const Tensor*> by_address;
};

std::shared_ptr<void> note_taken(const Tensor& tensor) {
  if (tensor.device == kHost) return nullptr;
  auto& all = per_process<TakenTensors>();
  std::unique_lock lock(all.mutex);
  const auto noted = all.by_address.emplace(tensor.data, &tensor);
  lock.unlock();
  return {nullptr, [&all, noted, generation = fork_generation()](void* /*null*/) {
            if (generation != fork_generation()) return;
            const std::lock_guard relock(all.mutex);
            all.by_address.erase(noted);
          }};
}

std::vector<Tensor> taken_at(std::uint64_t address) {
  auto& all = per_process<TakenTensors>();
  std::vector<Tensor> found;
  const std::lock_guard lock(all.mutex);
  const auto [first, last] = all.by_address.equal_range(reinterpret_cast<const void*>(address));
  std::transform(first, last, std::back_inserter(found), [](const auto& entry) { return *entry.second; });
  return found;
}

// Its deleter needs no GIL, so consumers may call it from any thread.
template <class Managed>
nb::object to_capsule(Tensor source, bool is_copy) {
  struct Exported {
    Managed managed;
    Tensor tensor;
    std::shared_ptr<void> taken{};
  };
  auto exported = std::make_unique<Exported>(Exported{{}, std::move(source)});
  Tensor& tensor = exported->tensor;
  for (std::int64_t& stride : tensor.strides) stride /= static_cast<std::int64_t>(tensor.dtype.size());
  const std::uint16_t lanes = tensor.dtype.code == dlpack::kPackedFloat4 ? 2 : 1;
  exported->managed.view = {tensor.device != kHost && tensor.nbytes() == 0 ? nullptr : tensor.data,
                            dlpack_device(tensor).first,
                            dlpack_device(tensor).second,
                            static_cast<std::int32_t>(tensor.shape.size()),
                            tensor.dtype.code,
                            static_cast<std::uint8_t>(tensor.dtype.bits / lanes),
                            lanes,
                            tensor.shape.data(),
                            tensor.strides.data(),
                            0};
  if constexpr (std::is_same_v<Managed, dlpack::Versioned>)
    exported->managed.flags = (tensor.read_only ? dlpack::kReadOnly : 0) | (is_copy ? dlpack::kIsCopied : 0);
  exported->taken = note_taken(tensor);
  exported->managed.context = exported.get();
  exported->managed.deleter = [](Managed* self) { delete static_cast<Exported*>(self->context); };
  PyObject* capsule = PyCapsule_New(&exported->managed, Managed::kName, [](PyObject* self) {
    if (PyCapsule_IsValid(self, Managed::kName) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  });
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = exported.release();
  return nb::steal(capsule);
}

// Memory of the host or of a GPU. Freeing the latter may wait for the whole GPU.
std::shared_ptr<void> allocate_on(int device, std::uint64_t bytes) {
  if (device == kHost) return {::operator new(bytes), [](void* data) { ::operator delete(data); }};
  cuda::Allocation memory = cuda::driver().allocate(device, std::max<std::uint64_t>(bytes, 1));
  return cuda::stream_aware_owner(
      reinterpret_cast<void*>(memory.addresses.offset),
      [owner = std::move(memory.owner)]() mutable { release_in_background(std::move(owner)); });
}

// A writable copy, made once the work on the recorded streams has ended.
Tensor copy_to(int device, const Tensor& tensor) {
  return without_gil([&](const Interrupt& interrupt) {
    cuda::StreamDependency dependency = cuda::StreamDependency::of({tensor});
    for (Backoff backoff; !dependency.has_finished(); backoff.pause()) {
      if (interrupt && interrupt()) fail(Code::kCancelled, "interrupted");
    }
    Tensor made = tensor;
    made.owner = allocate_on(device, tensor.nbytes());
    made.data = made.owner.get();
    made.read_only = false;
    made.device = device;
    if (made.nbytes() > 0) towline::copy(Layout::of({tensor}), Layout::of({made}), {0, made.nbytes()});
    return made;
  });
}

// Takes a handle, or a stream of torch's.
void record_stream(const Tensor& tensor, nb::handle stream) {
  const nb::object index = nb::getattr(nb::getattr(stream, "device", nb::none()), "index", nb::none());
  Stream user;
  if (!nb::try_cast(nb::getattr(stream, "cuda_stream", stream), user.handle)) {
    fail(Code::kInvalidArgument, "a stream is a CUDA handle or has one as cuda_stream, unlike ",
         nb::repr(stream).c_str());
  }
  nb::try_cast(index, user.device);
  tensor.record_stream(user);
}

// Towline's own work on a tensor has ended before anybody sees it, so the consumer need not wait.
nb::object to_dlpack(PythonTensor& self, std::optional<std::int64_t> stream, std::optional<Pair> max_version,
                     std::optional<Pair> device, std::optional<bool> copy) {
  const int home = self.tensor.device;
  const bool leaves = device && device->first == dlpack::kCpu && home != kHost;
  if ((device && !leaves && *device != dlpack_device(self.tensor)) || (leaves && copy == false)) {
    throw nb::buffer_error(cat("the tensor is on ", name_of_device(home)).c_str());
  }
  if (stream.value_or(0) < -1) fail(Code::kInvalidArgument, stream.value_or(0), " is no CUDA stream");
  // A GPU has no copy-on-write.
  const bool is_cached_on_gpu = self.tensor.read_only && home != kHost;
  if (is_cached_on_gpu && copy == false)
    throw nb::buffer_error("cached content on a GPU is exported as a copy; torch(shared=True) makes none");
  const bool is_copy = leaves || is_cached_on_gpu || copy == true;
  Tensor tensor = is_copy ? copy_to(leaves ? kHost : home, present(self.current())) : viewed(self);
  self.may_have_changed = self.may_have_changed || tensor.read_only;
  if (tensor.device != kHost && stream != -1)
    tensor.record_stream({static_cast<std::uintptr_t>(stream.value_or(0))});
  if (tensor.device != kHost) call_python("towline._frameworks", "follow_record_stream");
  return max_version && max_version->first >= 1 ? to_capsule<dlpack::Versioned>(std::move(tensor), is_copy)
                                                : to_capsule<dlpack::Unversioned>(std::move(tensor), is_copy);
}

nb::bytes to_bytes(const PythonTensor& self) {
  Tensor tensor = present(self.current());
  if (tensor.device != kHost || !cuda::StreamDependency::of({tensor}).empty())
    tensor = copy_to(kHost, tensor);
  return nb::bytes(tensor.data, tensor.nbytes());
}

template <class... Objects>
nb::object convert(const char* function, const Objects&... arguments) {
  return call_python("towline._views", function, arguments...);
}

// torch's allocator makes the copy of cached content on a GPU, as it need not wait for the driver.
nb::object to_torch(nb::handle self, bool shared) {
  Tensor tensor = nb::cast<const PythonTensor&>(self).tensor;
  if (!tensor.read_only || (tensor.device == kHost && !shared)) return convert("to_torch", self);
  tensor.read_only = false;
  return convert(shared ? "to_torch" : "to_torch_copy", nb::cast(PythonTensor{std::move(tensor)}));
}

void define_value_methods(nb::class_<PythonTensor>& tensor) {
  // `if node.lookup(...)` asks whether there is a tensor. Several elements have no other truth to contradict.
  tensor.def("__bool__", [](nb::handle self) {
    const Tensor& held = nb::cast<const PythonTensor&>(self).tensor;
    return (held.read_only && held.nbytes() > held.dtype.size()) || nb::cast<bool>(convert("to_bool", self));
  });
  for (const auto& [method, function] :
       {std::pair("__int__", "to_int"), std::pair("__float__", "to_float"),
        std::pair("__complex__", "to_complex"), std::pair("__str__", "to_text")}) {
    tensor.def(method, [name = function](nb::handle self) { return convert(name, self); });
  }
  for (const auto& [method, function] :
       {std::pair("__eq__", "equal"), std::pair("__ne__", "unequal"), std::pair("__format__", "to_text")}) {
    tensor.def(
        method, [name = function](nb::handle self, nb::handle other) { return convert(name, self, other); },
        nb::arg().none());
  }
  // NumPy asks for this when it gets no buffer, and would otherwise make an array that holds the object.
  tensor.def(
      "__array__",
      [](nb::handle self, nb::handle dtype, nb::handle copy) {
        return convert("to_array", self, dtype, copy);
      },
      "dtype"_a.none() = nb::none(), "copy"_a.none() = nb::none());
  tensor.attr("__hash__") = nb::none();
}

nb::object copy_of(const PythonTensor& self) {
  return nb::cast(PythonTensor{copy_to(self.tensor.device, present(self.current()))});
}

// A pickle names no device, as the process that opens it may have other GPUs or none.
nb::tuple reduce(nb::handle self) {
  return nb::make_tuple(
      nb::module_::import_("copyreg").attr("__newobj__"), nb::make_tuple(self.type()),
      nb::make_tuple(self.attr("dtype"), self.attr("shape"), to_bytes(nb::cast<const PythonTensor&>(self))));
}

void restore(PythonTensor& self, const std::tuple<std::string, Shape, nb::bytes>& state) {
  const auto& [dtype, shape, bytes] = state;
  Tensor tensor{.dtype = DType::parse(dtype), .shape = shape};
  if (dense_bytes(tensor.dtype, shape) != bytes.size()) {
    fail(Code::kInvalidArgument, "the pickle of a ", describe(tensor.dtype, shape), " has ", bytes.size(),
         " bytes, which is not its size");
  }
  tensor.strides = strides_of(tensor);
  tensor.owner = allocate_on(kHost, bytes.size());
  tensor.data = std::memcpy(tensor.owner.get(), bytes.data(), bytes.size());
  new (&self) PythonTensor{std::move(tensor)};
}

void define_copies(nb::class_<PythonTensor>& tensor) {
  tensor.def("__copy__", copy_of)
      .def(
          "__deepcopy__", [](const PythonTensor& self, nb::handle /*memo*/) { return copy_of(self); },
          nb::arg().none())
      .def("__reduce__", reduce)
      .def("__setstate__", restore);
}

}  // namespace

Tensor PythonTensor::current() const { return may_have_changed ? in_view(tensor, private_view) : tensor; }

nb::object export_tensor(Tensor tensor) {
  tensor.strides = strides_of(tensor);
  tensor.stream.reset();  // Python reaches it only through DLPack, which records the stream.
  if (tensor.device == kHost) pool_mappings::keep_across_forks(bytes_of(tensor), tensor.owner);
  return nb::cast(PythonTensor{std::move(tensor)});
}

void define_tensor(nb::module_& module) {
  using Self = const PythonTensor&;
  static std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}}};
  nb::class_<PythonTensor> tensor(
      module, "Tensor", nb::type_slots(slots.data()), nb::is_weak_referenceable(),
      R"(A dense tensor that Towline has received or allocated, usually in a node's pool.

`torch()`, `numpy()`, DLPack and `memoryview` give views of it without a copy. An item's room in the pool
is freed when the last of its tensors and their views is gone, and also the `Op` that received it.
[Data](data.md#tensor) says how a `Tensor` compares, converts and is pickled.)");
  tensor
      .def_prop_ro(
          "shape", [](Self self) { return nb::tuple(nb::cast(self.tensor.shape)); }, "The tensor's shape.")
      .def_prop_ro(
          "dtype", [](Self self) { return self.tensor.dtype.name(); },
          R"(The name of the tensor's dtype, such as `"bfloat16"`.)")
      .def_prop_ro(
          "device", [](Self self) { return name_of_device(self.tensor.device); },
          R"(Where the tensor lies: `"cpu"`, or a GPU such as `"cuda:0"`.)")
      .def_prop_ro(
          "nbytes", [](Self self) { return self.tensor.nbytes(); }, "The tensor's size in bytes.")
      .def(
          "numpy", [](nb::handle self) { return convert("to_numpy", self); },
          R"(Returns a NumPy array that shares this tensor's memory.

Raises:
    InvalidArgument: The tensor lies on a GPU, or has a dtype that NumPy lacks.
    Unavailable: NumPy is not installed, or `ml_dtypes`, which bfloat16 and float8 need.)")
      .def("torch", to_torch, nb::kw_only(), "shared"_a = false,
           R"(Returns a torch tensor that shares this tensor's memory, on the same device.

The view of a cached item is private, so that a change to it never reaches the cache.

Args:
    shared: For a cached item, return the cache's own memory instead. You must not write to it.

Raises:
    Unavailable: torch is not installed.)")
      .def("__dlpack__", to_dlpack, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", [](Self self) { return dlpack_device(self.tensor); })
      .def(
          "record_stream", [](Self self, nb::handle stream) { record_stream(self.tensor, stream); },
          R"(Tells Towline that work on a CUDA stream uses this tensor.

The tensor's room in the pool is not reused until that work has ended, and calls that are given the tensor
wait for the work. `torch()` already records the current stream, so call this for any other.

Args:
    stream: A `torch.cuda.Stream`, or a CUDA stream's handle. It must exist until the room is freed.)")
      .def("__bytes__", to_bytes)
      .def("__len__",
           [](Self self) {
             if (self.tensor.shape.empty()) throw nb::type_error("a Tensor of shape () has no len()");
             return self.tensor.shape.front();
           })
      .def("__repr__", [](Self self) {
        return cat("<towline.Tensor ", describe(self.tensor.dtype, self.tensor.shape),
                   self.tensor.device == kHost ? "" : " on " + name_of_device(self.tensor.device), ">");
      });
  define_value_methods(tensor);
  define_copies(tensor);
  module.def("record_stream_at", [](std::uint64_t address, nb::handle stream) {
    for (const Tensor& taken : taken_at(address)) record_stream(taken, stream);
  });
  module.def("has_withheld_memory", pool_mappings::has_withheld_memory);
}

}  // namespace towline::bindings
