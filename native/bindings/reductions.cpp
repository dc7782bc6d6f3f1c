// The kernels, for memory of this process.
#include "protocol/transaction/reductions.hpp"

#include <atomic>
#include <bit>

#include "bindings/common.hpp"
#include "device/direct/stream_copy.hpp"

namespace softub::python {
namespace {

Reduction reduction_for(const Pin& values, std::uint8_t code) {
  const Reduction reduction{static_cast<Combine>(code & 15), static_cast<Element>(code >> 4)};
  if (!reduction.fits(values.size())) throw nb::value_error("not a reduction of whole elements");
  return reduction;
}

template <typename Action>
void with_pair(nb::handle out, nb::handle data, Action action) {
  const Pin into = Pin::take(out, true);
  const Pin from = Pin::take(data, false);
  if (into.size() != from.size()) throw nb::value_error("the buffers differ in size");
  action(into, from);
}

}  // namespace

void bind_reductions(nb::module_& m) {
  m.def("reduce", [](nb::handle out, nb::handle data, std::uint8_t code) {
    with_pair(out, data, [&](const Pin& into, const Pin& from) {
      const Reduction reduction = reduction_for(into, code);
      const ReleaseGil unlocked(into.size() >= long_copy);
      reduction.apply(into.data(), from.data(), into.size());
    });
  });
  m.def("stream_copy", [](nb::handle out, nb::handle data) {
    with_pair(out, data, [](const Pin& into, const Pin& from) {
      const ReleaseGil unlocked(into.size() >= long_copy);
      if (into.size() != 0) stream_copy(into.data(), from.data(), into.size());
    });
  });
  m.def("divide", [](nb::handle out, std::uint8_t code, std::uint16_t by) {
    const Pin values = Pin::take(out, true);
    const Reduction reduction = reduction_for(values, code);
    if (by == 0) throw nb::value_error("cannot divide by zero");
    const ReleaseGil unlocked(values.size() >= long_copy);
    reduction.divide({values.data(), values.size()}, by);
  });
  m.def("can_sum", [](nb::handle data, std::uint8_t code, std::uint16_t count) {
    const Pin values = Pin::take(data, false);
    const Reduction reduction = reduction_for(values, code);
    if (count == 0) throw nb::value_error("a sum needs a term");
    const ReleaseGil unlocked(values.size() >= long_copy);
    return reduction.can_sum({values.data(), values.size()}, count);
  });
  // Atomic with peers' atomics on the same word.
  m.def("fetch_or", [](nb::handle word, std::uint64_t bits) {
    const Pin memory = Pin::take(word, true);
    if (memory.size() != sizeof bits ||
        std::bit_cast<std::uintptr_t>(memory.data()) % sizeof bits != 0) {
      throw nb::value_error("not an aligned word of 8 bytes");
    }
    return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(memory.data())).fetch_or(bits);
  });
}

}  // namespace softub::python
