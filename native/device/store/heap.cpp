#include "device/store/heap.hpp"

#include <bit>
#include <utility>

namespace softub::store {

Heap::Heap(ByteSpan memory, Ref begin, State& state)
    : memory_(memory.data()),
      begin_(begin),
      end_(static_cast<Ref>(memory.size() / unit)),
      state_(state),
      steps_left_(std::uint64_t{64} * end_) {}

Node& Heap::at(Ref ref) {
  if (ref < begin_ || ref > end_ - node_units || steps_left_-- == 0) throw Damaged{};
  return *reinterpret_cast<Node*>(memory_ + ref * unit);
}

std::uint64_t Heap::format(std::uint64_t bytes) {
  const auto units = static_cast<Ref>(std::min<std::uint64_t>(bytes / unit, end_ - begin_));
  state_ = {.end = begin_ + units};
  if (units >= node_units) make_free(begin_, units, 0);
  return free_bytes();
}

std::uint64_t Heap::free_bytes() const {
  std::uint64_t sum = 0;
  for (const List& list : state_.free) sum += list.bytes();
  return sum;
}

List& Heap::free_list(std::uint32_t units) {
  if (units < node_units) throw Damaged{};
  return state_.free[std::bit_width(units) - 1];
}

// A few of its own class may be long enough, and any of a higher one is.
Ref Heap::find_fit(std::uint64_t units) {
  constexpr int tries = 4;
  for (std::size_t size = std::bit_width(units) - 1; size < state_.free.size(); ++size) {
    Ref ref = state_.free[size].last;
    for (int i = 0; ref != 0 && i < tries; ++i, ref = at(ref).previous) {
      if (at(ref).units >= units) return ref;
    }
  }
  return 0;
}

Ref Heap::allocate(std::uint64_t bytes) {
  std::uint64_t left = whole_units(bytes) / unit;
  const auto gathered = std::span(state_.free).subspan(least_gathered);
  if (find_fit(node_units + left) == 0) {
    std::uint64_t room = 0;
    for (const List& list : gathered) room += list.units - list.count * node_units;
    if (room == 0 || room < left) return 0;
  }
  for (Ref first = 0, last = 0;;) {
    const Ref fit = find_fit(node_units + left);
    Ref ref = fit;
    for (auto list = gathered.rbegin(); ref == 0 && list != gathered.rend(); ++list) {
      ref = list->last;
    }
    carve(ref, fit != 0 ? node_units + left : at(ref).units);
    left -= std::min<std::uint64_t>(left, contents(ref).units);
    if (first == 0) {
      first = ref;
    } else {
      at(last).next_extent = ref;
      ++at(first).extents;
      at(first).total_units += at(ref).units;
    }
    if (left == 0) return first;
    last = ref;
  }
}

// What would be left stays with it, if that could hold nothing.
void Heap::carve(Ref ref, std::uint32_t units) {
  Node& node = at(ref);
  unlink(free_list(node.units), ref);
  if (node.units - units > node_units) {
    make_free(ref + units, node.units - units, units);
    node.units = units;
  }
  node = {node.units, node.units_before, 0, 0, 0, 0, 1, node.units};
}

void Heap::make_free(Ref ref, std::uint32_t units, std::uint32_t units_before) {
  at(ref) = {units, units_before, 0, 0, 0, 1, 1, units};
  append(free_list(units), ref);
  if (ref + units != state_.end) at(ref + units).units_before = units;
}

void Heap::release(Ref first) {
  for (Ref next = first; next != 0;) {
    Ref ref = std::exchange(next, at(next).next_extent);
    std::uint32_t units = at(ref).units;
    const auto merge = [&](Ref other) {
      if (at(other).is_free == 0) return false;
      unlink(free_list(at(other).units), other);
      units += at(other).units;
      return true;
    };
    if (ref + units != state_.end) merge(ref + units);
    if (const Ref before = ref - at(ref).units_before; before != ref && merge(before)) ref = before;
    make_free(ref, units, at(ref).units_before);
  }
}

void Heap::append(List& list, Ref ref) {
  Node& node = at(ref);
  node.previous = list.last;
  node.next = 0;
  (list.last != 0 ? at(list.last).next : list.first) = ref;
  list.last = ref;
  list.units += node.total_units;
  ++list.count;
}

void Heap::unlink(List& list, Ref ref) {
  const Node& node = at(ref);
  (node.previous != 0 ? at(node.previous).next : list.first) = node.next;
  (node.next != 0 ? at(node.next).previous : list.last) = node.previous;
  list.units -= node.total_units;
  --list.count;
}

void Heap::splice(List& to, List& from) {
  if (from.first == 0) return;
  (to.last != 0 ? at(to.last).next : to.first) = from.first;
  at(from.first).previous = to.last;
  to = {to.first, from.last, to.units + from.units, to.count + from.count};
  from = {};
}

}  // namespace softub::store
