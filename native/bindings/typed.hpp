// Python types that C++ cannot name, for the stub that the build generates from these bindings.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>

namespace softub::python {

namespace nb = nanobind;

template <std::size_t size>
struct TypeName {
  constexpr TypeName(const char (&given)[size]) { std::copy_n(given, size, text); }
  char text[size]{};
};

// A `Base`, which the stub calls `name`. Only mypy holds a caller to that name.
template <TypeName name, typename Base = nb::handle>
struct Typed : Base {
  static constexpr auto Name = nb::detail::const_name(name.text);
  using Base::Base;
  Typed(Base value) : Base(std::move(value)) {}
};

// An integer of more than 64 bits, such as an EID.
using WideInt = Typed<"int">;
using CompletionObject = Typed<"softub._core._completion.Completion", nb::object>;
using CompletionList = Typed<"list[softub._core._completion.Completion]", nb::list>;
using CounterDict = Typed<"dict[str, int]", nb::dict>;

}  // namespace softub::python
