// Makes softub.Completion objects, which may run any Python code.
#pragma once

#include <span>

#include "bindings/posted.hpp"

namespace softub::python {

struct Ended {
  Completion completion;
  // Null for a marker.
  Claimed posted;
};

nb::object to_python(const Completion& completion, const Posted& posted);
// Also lets go of what each kept alive.
nb::list to_python(std::span<Ended> all);

}  // namespace softub::python
