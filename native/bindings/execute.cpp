// Python's calls of the executor.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/executor.hpp"

namespace softub::python {
namespace {

std::optional<std::vector<PlanFailure>> execute(const std::vector<PlanStep>& steps, bool ordered,
                                                double seconds, double max_silence) {
  Executor executor(ordered, max_silence);
  for (const auto& [plan, imports] : steps) executor.add(*plan, imports);
  return executor.run(seconds) ? std::optional(executor.failures()) : std::nullopt;
}

// Returns the first failure, if there is one, and the indexes of the pairs that did not succeed.
std::optional<std::pair<CompletionObject, std::vector<std::uint32_t>>> execute_pairs(
    nb::pointer_and_handle<Remote> remote, int opcode, nb::handle pairs, std::size_t limit) {
  const Plan plan = Plan::of_pairs(static_cast<Opcode>(opcode), pairs, limit);
  Executor executor(true);
  executor.add(plan, {{0, remote}});
  double seconds = INFINITY;
  executor.run(seconds);
  for (const auto& [step, target, completion, failed] : executor.failures()) {
    return std::pair(completion, failed.distinct(&Plan::Piece::index));
  }
  return {};
}

// One read or write, which raises as a blocking call does.
void execute_one(nb::pointer_and_handle<Remote> remote, int opcode, nb::handle data,
                 nb::handle offset) {
  const nb::tuple pairs = nb::make_tuple(nb::make_tuple(offset, data));
  if (const auto failure = execute_pairs(remote, opcode, pairs, 1)) {
    raise_exception(call_python("softub._core._executor", "take_error", failure->first));
  }
}

}  // namespace

void bind_executor(nb::module_& m) {
  nb::cpp_function_def(execute_one, nb::scope(m.attr("Remote")), nb::name("_execute"),
                       nb::is_method(), "opcode"_a, "data"_a.none(), "offset"_a);
  m.def("execute", execute, "steps"_a, "ordered"_a, "seconds"_a, "max_silence"_a);
  m.def("refuse_overlap", refuse_overlap, "plan"_a, "imports"_a);
  m.def("execute_pairs", execute_pairs, "remote"_a, "opcode"_a, "pairs"_a.none(), "limit"_a);
}

}  // namespace softub::python
