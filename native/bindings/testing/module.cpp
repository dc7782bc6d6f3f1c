// What only tests, storms and fuzzers call. The CMake option SOFTUB_TESTING builds it.
#include "bindings/testing/testing.hpp"

NB_MODULE(_testing, m) {
  using namespace softub::python;
  // It has the types that these functions take and return, and translates their errors.
  nb::module_::import_("softub._core._native");
  bind_coherence(m);
  bind_collective_parts(m);
  bind_network_probes(m);
  bind_protocol(m);
}
