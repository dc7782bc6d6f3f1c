// Arrays of other libraries, through DLPack.
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/common.hpp"

namespace softub::python {

PyTypeObject* tensor_type = nullptr;

namespace {

using nb::dlpack::dltensor;
constexpr std::int32_t cuda_device = nb::device::cuda::value;

// DLPack 1.2's table of C functions, which a type offers as `__dlpack_c_exchange_api__`.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  std::array<void*, 4> unused;
  int (*describe)(void* object, dltensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** out);
};
const ExchangeApi* exchange_api = nullptr;

// Empty unless its elements lie side by side in C order.
std::optional<std::uint64_t> contiguous_count(std::span<const std::int64_t> shape,
                                              const std::int64_t* strides) {
  std::uint64_t count = 1;
  bool in_order = true;
  for (std::size_t axis = shape.size(); axis-- > 0; count *= shape[axis]) {
    in_order = in_order &&
               (strides == nullptr || shape[axis] == 1 || std::cmp_equal(strides[axis], count));
  }
  return in_order || count == 0 ? std::optional(count) : std::nullopt;
}

void learn_tensor_type(nb::handle type, nb::handle capsule) {
  const auto* api =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  PyErr_Clear();
  if (api == nullptr || api->major_version != 1 || api->describe == nullptr) return;
  exchange_api = api;
  tensor_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
}

// It has taken over a capsule, and keeps the producer's memory allocated.
struct ImportedArray {
  explicit ImportedArray(nb::handle capsule) {
    nb::ndarray<> changeable;
    writable = nb::try_cast(capsule, changeable, false);
    array = writable ? nb::ndarray<nb::ro>(changeable) : nb::cast<nb::ndarray<nb::ro>>(capsule);
  }

  nb::ndarray<nb::ro> array;
  bool writable = false;
};

nb::object export_array(nb::pointer_and_handle<Buffer> buffer) {
  const ByteSpan bytes = buffer.p->bytes;
  const nb::ndarray<std::uint8_t> array(
      reinterpret_cast<void*>(untagged(bytes.data())), {bytes.size()}, buffer.h, {},
      nb::dtype<std::uint8_t>(), cuda_device, static_cast<int>(accelerator_number(bytes.data())));
  return nb::cast(array, nb::rv_policy::reference);
}

}  // namespace

std::optional<FoundTensor> find_tensor(PyObject* object, Placements& placements) {
  dltensor tensor;
  void* stream = nullptr;
  if (exchange_api->describe(object, &tensor) != 0 || tensor.device.device_type != cuda_device ||
      exchange_api->current_stream(cuda_device, tensor.device.device_id, &stream) != 0) {
    PyErr_Clear();
    return {};
  }
  // DLPack does not show a lazy conjugate, or the lazy negation of its imaginary part.
  const std::span<const std::int64_t> shape(tensor.shape, tensor.ndim);
  const std::uint64_t count = contiguous_count(shape, tensor.strides).value_or(0);
  if (count < 2 || tensor.dtype.code == std::uint8_t(nb::dlpack::dtype_code::Complex)) return {};
  const std::uint64_t size = count * tensor.dtype.bits * tensor.dtype.lanes / 8;
  const std::uint64_t address = reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset;
  // It is not, if its storage has been freed.
  if (placements.find(address, size).kind != Placement::accelerator) return {};
  return FoundTensor{{tagged(tensor.device.device_id, address), size},
                     reinterpret_cast<std::uintptr_t>(stream),
                     std::bit_cast<std::uint32_t>(tensor.dtype),
                     shape};
}

void bind_dlpack(nb::module_& m) {
  m.def("learn_tensor_type", learn_tensor_type, "type"_a, "exchange_api"_a);
  m.def("export_array", export_array, "buffer"_a);
  nb::class_<ImportedArray>(m, "ImportedArray")
      .def(nb::init<nb::handle>(), "capsule"_a)
      .def_ro("writable", &ImportedArray::writable)
      .def_prop_ro("address",
                   [](const ImportedArray& self) {
                     return reinterpret_cast<std::uintptr_t>(self.array.data());
                   })
      .def_prop_ro("nbytes", [](const ImportedArray& self) { return self.array.nbytes(); })
      .def_prop_ro("dtype",
                   [](const ImportedArray& self) {
                     const nb::dlpack::dtype type = self.array.dtype();
                     return std::tuple<int, int, int>(type.code, type.bits, type.lanes);
                   })
      .def_prop_ro("shape",
                   [](const ImportedArray& self) {
                     const std::int64_t* first = self.array.shape_ptr();
                     return std::vector(first, first + self.array.ndim());
                   })
      .def_prop_ro("is_contiguous", [](const ImportedArray& self) {
        const std::span shape(self.array.shape_ptr(), self.array.ndim());
        return contiguous_count(shape, self.array.stride_ptr()).has_value();
      });
}

}  // namespace softub::python
