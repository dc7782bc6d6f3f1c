#include "bindings/plan.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bitset>
#include <map>
#include <set>

#include "protocol/packet/crc.hpp"
#include "protocol/transaction/atomics.hpp"

namespace softub::python {
namespace {

// A start and a length.
using AddressRange = std::pair<std::uint64_t, std::uint64_t>;

// Numbered ranges that are apart. The GIL guards them.
class AddressRanges {
 public:
  struct Entry {
    bool holds(AddressRange wanted) const {
      return length != 0 && wanted.first - start <= length &&
             wanted.second <= length - (wanted.first - start);
    }

    std::uint64_t start = 0;
    std::uint64_t length = 0;
    std::uint32_t number = 0;
  };

  explicit AddressRanges(const std::vector<AddressRange>& ranges) {
    for (std::uint32_t number = 0; const auto& [start, length] : ranges) {
      replace(start, length, number++);
    }
  }

  // Whether one holds all of `wanted`. It tries `last` first, and leaves there the one that does.
  bool find(AddressRange wanted, Entry& last) const {
    if (last.holds(wanted)) return true;
    const auto next = by_start_.upper_bound(wanted.first);
    if (next == by_start_.begin() || !std::prev(next)->second.holds(wanted)) return false;
    last = std::prev(next)->second;
    return true;
  }

  // The start and the length of the last one that overlaps this range.
  std::optional<AddressRange> overlapping(std::uint64_t start, std::uint64_t length) const {
    auto next = by_start_.lower_bound(start + std::min(length, UINT64_MAX - start));
    if (next == by_start_.begin()) return {};
    const Entry& entry = (--next)->second;
    if (entry.start < start && entry.length <= start - entry.start) return {};
    return AddressRange(entry.start, entry.length);
  }

  // Adds one in place of those that it overlaps, and returns their numbers.
  std::vector<std::uint32_t> replace(std::uint64_t start, std::uint64_t length,
                                     std::uint32_t number) {
    std::vector<std::uint32_t> replaced;
    while (const auto other = overlapping(start, length)) {
      replaced.push_back(by_start_.extract(other->first).mapped().number);
    }
    by_start_[start] = {start, length, number};
    return replaced;
  }

  void erase(std::uint64_t start) { by_start_.erase(start); }

 private:
  std::map<std::uint64_t, Entry> by_start_;
};

// Calls a function of the C API that may run Python code. Null, with no error, ends an iteration.
nb::object apply_api(PyObject* (*function)(PyObject*), nb::handle argument) {
  PyObject* result = or_hang_at_exit([&] { return function(argument.ptr()); });
  if (result == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object as_int(nb::handle number) {
  return PyLong_CheckExact(number.ptr()) ? nb::borrow(number) : apply_api(PyNumber_Index, number);
}

std::uint64_t unsigned_item(nb::handle numbers, std::size_t index) {
  const std::uint64_t value =
      PyLong_AsUnsignedLong(as_int(PyTuple_GET_ITEM(numbers.ptr(), index)).ptr());
  if (value == UINT64_MAX && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

// What lies beyond 64 bits still lies beyond any segment.
std::int64_t clamped_offset(nb::handle number) {
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(as_int(number).ptr(), &overflow);
  return overflow == 0 ? value : overflow > 0 ? INT64_MAX : INT64_MIN;
}

// Notices a generator that refills one buffer, whose earlier pieces would get its last bytes.
class RefillCheck {
 public:
  void add(const Plan::Piece& piece) {
    const ByteView bytes(piece.local, piece.length);
    seen_.push_back({bytes, on_accelerator(piece.local) ? 0 : crc32(0, bytes), piece.index});
  }

  void finish() {
    std::ranges::sort(seen_, {}, [](const Seen& each) { return each.bytes.data(); });
    const auto overlap = [](const Seen& first, const Seen& second) {
      return first.bytes.data() + first.bytes.size() > second.bytes.data();
    };
    if (std::ranges::adjacent_find(seen_, overlap) == seen_.end()) return;
    // Those on accelerators come last, and there a change cannot be seen.
    const auto unseen = std::ranges::find_if(
        seen_, [](const Seen& each) { return on_accelerator(each.bytes.data()); });
    if (std::adjacent_find(unseen, seen_.end(), overlap) != seen_.end()) {
      throw nb::value_error(
          "the iterator gave the same GPU memory twice, and may have changed it in between; give "
          "each piece a buffer of its own, or pass a list");
    }
    for (const Seen& each : std::span(seen_.begin(), unseen)) {
      if (crc32(0, each.bytes) == each.crc) continue;
      throw nb::value_error(("the iterator changed the buffer of piece " +
                             std::to_string(each.index) +
                             " after giving it; give each piece a buffer of its own")
                                .c_str());
    }
  }

 private:
  struct Seen {
    ByteView bytes;
    std::uint32_t crc;
    std::uint32_t index;
  };
  std::vector<Seen> seen_;
};

// A tuple of numbers, or a buffer of 8-byte integers.
class AddressColumn {
 public:
  explicit AddressColumn(nb::handle numbers) : numbers_(numbers) {
    if (!PyTuple_Check(numbers.ptr())) words_.emplace(Pin::take(numbers, false));
  }

  std::size_t size() const {
    return words_ ? words_->size() / sizeof(std::uint64_t) : nb::len(numbers_);
  }

  std::uint64_t operator[](std::size_t index) const {
    if (!words_) return unsigned_item(numbers_, index);
    std::uint64_t value = 0;
    std::memcpy(&value, words_->data() + index * sizeof value, sizeof value);
    return value;
  }

 private:
  nb::handle numbers_;
  std::optional<Pin> words_;
};

Plan plan_of_addresses(Opcode opcode, const AddressColumn& local, const AddressColumn& remote,
                       const AddressColumn& lengths) {
  Plan plan{opcode};
  const std::size_t count = std::min({local.size(), remote.size(), lengths.size()});
  plan.pieces.reserve(count);
  for (std::uint32_t i = 0; i < count; ++i) {
    const Plan::Piece piece{reinterpret_cast<std::byte*>(local[i]), remote[i], lengths[i], 0, i};
    if (piece.length != 0) plan.pieces.push_back(piece);
  }
  return plan;
}

// Row n of `rows` belongs at offsets[n], which are 8-byte integers.
Plan plan_of_rows(Opcode opcode, nb::handle offsets, nb::handle rows, std::uint8_t function) {
  Plan plan{opcode, function, std::make_shared<std::vector<Pin>>()};
  const Pin numbers = Pin::take(offsets, false);
  const Pin& memory = plan.pins->emplace_back(Pin::view(rows, opcode != Opcode::write));
  const std::size_t count = numbers.size() / sizeof(std::uint64_t);
  const std::size_t parts = is_atomic(opcode) ? 3 : 1;
  const std::size_t length = count != 0 ? memory.size() / count / parts : 0;
  if (count * parts * length != memory.size()) throw nb::value_error("give a row for each offset");
  plan.pieces.reserve(count);
  for (std::uint32_t i = 0; i < count; ++i) {
    std::uint64_t offset = 0;
    std::memcpy(&offset, numbers.data() + i * sizeof offset, sizeof offset);
    plan.pieces.push_back({memory.data() + i * parts * length, offset, length, 0, i});
  }
  return plan;
}

// The local or remote ends that lie in no one of `ranges`.
std::vector<AddressRange> strays(const Plan& plan, const AddressRanges& ranges, bool remote) {
  std::vector<AddressRange> found;
  AddressRanges::Entry last;
  for (const Plan::Piece& piece : plan.pieces) {
    const AddressRange end{remote ? piece.offset : untagged(piece.local), piece.length};
    if (!ranges.find(end, last)) found.push_back(end);
  }
  return found;
}

// For raw addresses. Tags those that are on accelerators, and has the plan follow stream_of(number)
// there. Returns the local ends that are neither that nor in one of `host`.
std::vector<AddressRange> locate(Plan& plan, const AddressRanges& host, nb::handle stream_of) {
  std::vector<AddressRange> others;
  Accelerated accelerated;
  std::optional<bool> may_be_accelerated;
  std::bitset<max_accelerators> followed;
  AddressRanges::Entry last;
  for (Plan::Piece& piece : plan.pieces) {
    const AddressRange end{reinterpret_cast<std::uintptr_t>(piece.local), piece.length};
    if (host.find(end, last)) continue;
    if (!may_be_accelerated) may_be_accelerated = accelerators_are_started();
    const Placement place =
        *may_be_accelerated ? accelerated.placements.find(end.first, end.second) : Placement{};
    if (place.kind != Placement::accelerator) {
      others.push_back(end);
      continue;
    }
    piece.local = tagged(place.number, end.first);
    if (followed[place.number]) continue;
    followed[place.number] = true;
    accelerated.follow(piece.local, nb::cast<std::uintptr_t>(stream_of(place.number)));
  }
  plan.after_streams = accelerated.mark();
  return others;
}

// The offset and length of the first piece that reaches beyond `size`, or else of the first.
std::pair<std::int64_t, std::uint64_t> piece_to_check(const Plan& plan, std::uint64_t size) {
  if (plan.pieces.empty()) return {};
  const auto found = std::ranges::find_if(plan.pieces, [&](const Plan::Piece& piece) {
    return piece.offset > size || piece.length > size - piece.offset;
  });
  const Plan::Piece& piece = found != plan.pieces.end() ? *found : plan.pieces.front();
  return {piece.offset, piece.length};
}

// The lowest offset of its pieces, and the end of the one that reaches furthest.
std::pair<std::uint64_t, std::uint64_t> span_of(const Plan& plan) {
  if (plan.pieces.empty()) return {};
  std::uint64_t start = UINT64_MAX;
  std::uint64_t end = 0;
  for (const Plan::Piece& piece : plan.pieces) {
    start = std::min(start, piece.offset);
    end = std::max(end, piece.offset + piece.length);
  }
  return {start, end};
}

// Removes the first `most` bytes of a piece, or all, and returns them.
Plan::Piece cut_front(Plan::Piece& piece, std::uint64_t most) {
  Plan::Piece head = piece;
  head.length = std::min(piece.length, most);
  piece.local += head.length;
  piece.offset += head.length;
  piece.length -= head.length;
  return head;
}

// Makes each of `ranges` a target. Pieces are cut where they cross from one into the next, and
// joined where they follow each other at both ends.
Plan place(const Plan& plan, const AddressRanges& ranges) {
  Plan placed = plan.blank();
  placed.pieces.reserve(plan.pieces.size());
  Plan::Piece* last = nullptr;
  AddressRanges::Entry range;
  for (Plan::Piece rest : plan.pieces) {
    while (rest.length != 0) {
      const std::uint64_t whole = is_atomic(plan.opcode) ? rest.length : 1;
      if (!ranges.find({rest.offset, whole}, range))
        throw nb::value_error("a piece lies outside the ranges");
      Plan::Piece piece = cut_front(rest, range.start + range.length - rest.offset);
      piece.target = range.number;
      piece.offset -= range.start;
      if (last != nullptr && last->target == piece.target &&
          last->local + last->length == piece.local &&
          last->offset + last->length == piece.offset) {
        last->length += piece.length;
      } else {
        last = &placed.pieces.emplace_back(piece);
      }
    }
  }
  return placed;
}

// Takes slices from the front of `plan`, and deals them round-robin into up to `count` plans.
std::vector<Plan> deal(Plan& plan, std::size_t count, std::size_t max_slices,
                       std::uint64_t slice_size) {
  std::vector<Plan> dealt;
  const auto is_one_slice = [&](const Plan::Piece& piece) { return piece.length <= slice_size; };
  // A copy would make the heap grow and shrink with each call, and its page faults are not cheap.
  if (count == 1 && plan.pieces.size() <= max_slices &&
      std::ranges::all_of(plan.pieces, is_one_slice)) {
    dealt.emplace_back(plan.blank()).pieces.swap(plan.pieces);
    return dealt;
  }
  auto next = plan.pieces.begin();
  for (std::size_t n = 0, turn = 0; n < count * max_slices && next != plan.pieces.end(); ++n) {
    if (n < count) dealt.push_back(plan.blank());
    dealt[turn].pieces.push_back(cut_front(*next, slice_size));
    if (next->length == 0) ++next;
    if (++turn == count) turn = 0;
  }
  plan.pieces.erase(plan.pieces.begin(), next);
  return dealt;
}

// How many of the callers' pieces have touched each page. The GIL guards it.
struct PageCounts {
  void add_plan(const Plan& plan) {
    std::pair<std::uint32_t, std::uint64_t> last{0, UINT64_MAX};
    for (const Plan::Piece& piece : plan.pieces) {
      if (piece.length == 0) continue;
      const std::uint64_t end = piece.offset + piece.length;
      for (std::uint64_t page = piece.offset / page_size; page * page_size < end; ++page) {
        const std::pair touch(piece.index, page);
        if (std::exchange(last, touch) != touch) ++counts[page];
      }
    }
  }

  std::uint64_t page_size;
  std::unordered_map<std::uint64_t, std::uint64_t> counts{};
};

std::uint64_t total_bytes(const Plan& plan) {
  std::uint64_t sum = 0;
  for (const Plan::Piece& piece : plan.pieces) sum += piece.length;
  return sum;
}

}  // namespace

Plan Plan::of_pairs(Opcode opcode, nb::handle pairs, std::size_t limit) {
  Plan plan{opcode, 0, std::make_shared<std::vector<Pin>>()};
  if (PyList_CheckExact(pairs.ptr())) {
    plan.pieces.reserve(std::min(nb::len(pairs), limit));
    plan.pins->reserve(plan.pieces.capacity());
  }
  const bool may_refill = opcode == Opcode::write && !PyList_CheckExact(pairs.ptr()) &&
                          !PyTuple_CheckExact(pairs.ptr());
  RefillCheck refills;
  Accelerated accelerated;
  const nb::object iterator = apply_api(PyObject_GetIter, pairs);
  for (std::uint32_t index = 0; nb::object pair = apply_api(PyIter_Next, iterator); ++index) {
    if (index == limit) {
      throw Error(Error::limit,
                  "a call takes at most " + std::to_string(limit) + " pieces; make several calls");
    }
    if (PyList_Check(pair.ptr())) pair = apply_api(PyList_AsTuple, pair);
    if (!PyTuple_Check(pair.ptr()) || PyTuple_GET_SIZE(pair.ptr()) != 2) {
      throw nb::type_error(
          ("piece " + std::to_string(index) + " is not a pair; give (offset, buffer)").c_str());
    }
    std::uint64_t offset = clamped_offset(PyTuple_GET_ITEM(pair.ptr(), 0));
    const auto add = [&](nb::handle buffer) {
      const Pin& pin =
          plan.pins->emplace_back(Pin::view(buffer, opcode == Opcode::read, false, &accelerated));
      plan.pieces.push_back({pin.data(), offset, pin.size(), 0, index});
      if (may_refill && !PyBytes_CheckExact(buffer.ptr())) refills.add(plan.pieces.back());
      offset += pin.size();
    };
    const nb::handle data = PyTuple_GET_ITEM(pair.ptr(), 1);
    if (!PyList_Check(data.ptr())) {
      add(data);
    } else if (nb::len(data) == 0) {
      plan.pieces.push_back({nullptr, offset, 0, 0, index});
    } else {
      // A copy, since converting a buffer runs Python code, which could change the list.
      const auto buffers = nb::borrow<nb::tuple>(apply_api(PyList_AsTuple, data));
      for (const nb::handle buffer : buffers) add(buffer);
    }
  }
  refills.finish();
  plan.after_streams = accelerated.mark();
  return plan;
}

std::vector<std::uint32_t> Plan::distinct(std::uint32_t Piece::* field) const {
  std::set<std::uint32_t> values;
  std::optional<std::uint32_t> last;
  for (const Piece& piece : pieces) {
    if (std::exchange(last, piece.*field) != piece.*field) values.insert(piece.*field);
  }
  return {values.begin(), values.end()};
}

void bind_plan(nb::module_& m) {
  using Numbers = Typed<"tuple[int, ...] | memoryview", nb::object>;
  nb::class_<AddressRanges>(m, "AddressRanges")
      .def(nb::init<std::vector<AddressRange>>(), "starts_and_lengths"_a)
      .def("overlapping", &AddressRanges::overlapping, "start"_a, "length"_a)
      .def("replace", &AddressRanges::replace, "start"_a, "length"_a, "number"_a = 0)
      .def("erase", &AddressRanges::erase, "start"_a);
  nb::class_<Plan>(m, "Plan")
      .def_static(
          "of_pairs",
          [](int opcode, nb::handle pairs, std::size_t limit) {
            return Plan::of_pairs(static_cast<Opcode>(opcode), pairs, limit);
          },
          "opcode"_a, "pairs"_a.none(), "limit"_a)
      .def_static(
          "of_rows",
          [](int opcode, nb::handle offsets, nb::handle rows, std::uint8_t function) {
            return plan_of_rows(static_cast<Opcode>(opcode), offsets, rows, function);
          },
          "opcode"_a, "offsets"_a, "rows"_a, "function"_a = 0)
      .def_static(
          "of_addresses",
          [](int opcode, const Numbers& local, const Numbers& remote, const Numbers& lengths) {
            return plan_of_addresses(static_cast<Opcode>(opcode), AddressColumn(local),
                                     AddressColumn(remote), AddressColumn(lengths));
          },
          "opcode"_a, "local"_a, "remote"_a, "lengths"_a)
      .def("__len__", [](const Plan& self) { return self.pieces.size(); })
      .def_prop_ro("opcode", [](const Plan& self) { return static_cast<int>(self.opcode); })
      .def_prop_ro("nbytes", total_bytes)
      .def_prop_ro("on_accelerator",
                   [](const Plan& self) {
                     return std::ranges::any_of(self.pieces, [](const Plan::Piece& piece) {
                       return on_accelerator(piece.local);
                     });
                   })
      .def("targets", [](const Plan& self) { return self.distinct(&Plan::Piece::target); })
      .def("strays", strays, "ranges"_a, "remote"_a)
      .def("locate", locate, "host"_a, "stream_of"_a)
      .def("piece_to_check", piece_to_check, "size"_a)
      .def("span", span_of)
      .def("place", place, "ranges"_a)
      .def("deal", deal, "count"_a, "max_slices"_a, "slice_size"_a)
      .def(
          "extend",
          [](Plan& self, const Plan& more) {
            if (more.pins != self.pins) throw nb::value_error("that is no part of the same plan");
            self.pieces.insert(self.pieces.end(), more.pieces.begin(), more.pieces.end());
          },
          "more"_a);
  nb::class_<PageCounts>(m, "PageCounts")
      .def(nb::init<std::uint64_t>(), "page_size"_a)
      .def("add_plan", &PageCounts::add_plan, "plan"_a)
      .def(
          "add",
          [](PageCounts& self, std::uint64_t page, std::uint64_t count) {
            self.counts[page] += count;
          },
          "page"_a, "count"_a)
      .def("take", [](PageCounts& self) { return std::exchange(self.counts, {}); });
}

}  // namespace softub::python
