// Parts of collectives, without a group.
#include "bindings/collectives/stager.hpp"
#include "bindings/testing/testing.hpp"
#include "protocol/transaction/reductions.hpp"

namespace softub::python {

void bind_collective_parts(nb::module_& m) {
  m.def("divide", [](const Buffer& values, std::uint8_t code, std::uint16_t by) {
    const Reduction reduction{static_cast<Combine>(code & 15), static_cast<Element>(code >> 4)};
    if (by == 0 || !reduction.fits(values.bytes.size())) throw nb::value_error("not an average");
    reduction.divide(values.bytes, by);
  });
  // Returns whether it streamed, where a plain copy takes `plain` times as long as that.
  nb::class_<Stager>(m, "Stager")
      .def(nb::init<>())
      .def("stage", [](Stager& self, std::uint64_t size, double plain) {
        double now = 0;
        bool streamed = false;
        const auto copy = [&](bool streams) {
          streamed = streams;
          now += streams ? 1 : plain;
        };
        self.stage(size, copy, [&] { return now; });
        return streamed;
      });
}

}  // namespace softub::python
