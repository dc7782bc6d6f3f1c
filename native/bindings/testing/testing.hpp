#pragma once

#include "bindings/common.hpp"

namespace softub::python {

void bind_coherence(nb::module_& m);
void bind_collective_parts(nb::module_& m);
void bind_network_probes(nb::module_& m);
void bind_protocol(nb::module_& m);

}  // namespace softub::python
