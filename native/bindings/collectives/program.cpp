#include "bindings/collectives/program.hpp"

#include <map>
#include <stdexcept>
#include <utility>

namespace softub::python {

Program::Program(const std::vector<GivenLoop>& given, std::uint64_t call_digest,
                 std::uint64_t split_balance, std::uint8_t code, std::uint16_t by)
    : digest(call_digest),
      balance(split_balance),
      reduction{static_cast<Combine>(code & 15), static_cast<Element>(code >> 4)},
      divisor(by) {
  if (by == 0 || (by > 1 && !reduction.fits(0))) throw std::invalid_argument("not an average");
  for (const auto& [repeats, stride, steps] : given) {
    if (repeats == 0 || steps.empty()) continue;
    Loop& loop = loops.emplace_back(Loop{repeats, stride, {}});
    for (const auto& step : steps) loop.steps.push_back(read_step(step, loop));
  }
}

Program::Step Program::read_step(const std::vector<GivenOperation>& given, const Loop& loop) {
  using Latest = std::map<std::pair<std::uint32_t, std::uint64_t>, std::int32_t>;
  Step step;
  Latest on_ring;
  Latest at_place;
  const auto succeed = [&](Latest& latest, Latest::key_type key) {
    return std::exchange(latest.try_emplace(key, -1).first->second, step.size());
  };
  const auto cover = [&](Place place, std::uint64_t length) {
    const std::uint64_t last = place.area == scratch ? 0 : (loop.repeats - 1) * loop.stride;
    extents.at(place.area) = std::max(extents.at(place.area), last + place.offset + length);
  };
  for (const auto& [number, peer, area, offset, length, source_area, source_offset] : given) {
    if (length == 0) continue;
    const Kind kind{number};
    const bool computes = kind == Kind::receive_reduce || kind >= Kind::reduce;
    if (kind > Kind::divide || (computes && !reduction.fits(length)) ||
        (kind != Kind::send && area == data)) {
      throw std::invalid_argument("not an operation of a collective");
    }
    Operation operation{kind, peer, {area, offset}, length, {source_area, source_offset}};
    cover(operation.place, length);
    if (kind == Kind::copy || kind == Kind::reduce) cover(operation.source, length);
    if (kind < Kind::copy) {
      operation.after = succeed(on_ring, {peer, kind == Kind::send});
      ranks = std::max(ranks, peer + 1);
    }
    if (kind != Kind::send) operation.behind = succeed(at_place, {area, offset});
    work += loop.repeats * length;
    step.push_back(operation);
  }
  return step;
}

}  // namespace softub::python
