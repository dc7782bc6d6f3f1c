// What softub.store runs for each call. Python keeps the list of shards, and deals with failures.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/store/call.hpp"
#include "device/store/shard.hpp"

namespace softub::python {
namespace {

using StoreShards = std::vector<const StoreShard*>;
using StoreFailures = std::vector<StoreCall::Failure>;
using AnyList = Typed<"list[typing.Any]", nb::list>;

// Bounds the memory of one round's messages.
constexpr std::size_t max_items_per_round = 1 << 16;
// How often a key is tried whose object is replaced, or whose shard fails, under it.
constexpr int max_tries = 16;

// None if the time has run out.
std::optional<StoreFailures> run_batch(StoreSession& session, StoreBatch& batch,
                                       const StoreShards& shards, std::uint64_t capacity,
                                       bool is_all_given, std::uint64_t free_elsewhere,
                                       double seconds, double max_silence) {
  std::vector<std::uint32_t> unsettled;
  unsettled.reserve(batch.keys.size());
  for (std::uint32_t place = 0; place < batch.keys.size(); ++place) {
    if (!batch.is_settled(batch.keys[place])) unsettled.push_back(place);
  }
  const std::size_t most = max_items_per_round / std::max<std::size_t>(1, shards.size());
  StoreCall call(session, shards, seconds, max_silence);
  if (batch.has_accelerated_parts && !shards.empty()) {
    // Before anything is evicted, since it may run out of pinned memory.
    Device& device = *call.shards.front().remote.device;
    const Guard guard = device.lock();
    for (std::uint32_t tag = 0; const ByteSpan part : batch.parts) {
      if (std::exchange(tag, tag_of(part.data())) != tag_of(part.data()))
        device.prepare_for(part.data());
    }
  }
  const auto attempt = [&](std::span<const std::uint32_t> keys) {
    return batch.verb == StoreBatch::Verb::put
               ? put_objects(call, batch, keys, {capacity, is_all_given, free_elsewhere})
               : get_objects(call, batch, keys);
  };
  try {
    for (std::size_t start = 0; start < unsettled.size(); start += most) {
      std::vector<std::uint32_t> again =
          attempt(std::span(unsettled).subspan(start, std::min(most, unsettled.size() - start)));
      for (int i = 1; i < max_tries && !again.empty() && !call.has_failed_locally; ++i) {
        again = attempt(again);
      }
      if (call.has_failed_locally) break;
    }
  } catch (const StoreCall::TimedOut&) {
    return {};
  }
  batch.evicted += call.evicted;
  return std::move(call.failures);
}

// By the number of each shard that has answered: its Description, and then its free bytes.
using ShardFigures = std::map<std::uint32_t, std::vector<std::uint64_t>>;

// A shard that is blank is first given `capacity`, unless that is 0, and the `settings`.
std::optional<std::pair<ShardFigures, StoreFailures>> describe_shards(
    StoreSession& session, const StoreShards& shards, std::uint64_t capacity,
    std::array<std::uint64_t, 2> settings, double seconds, double max_silence) {
  ShardFigures figures;
  StoreCall call(session, shards, seconds, max_silence);
  for (std::uint32_t s = 0; s < shards.size(); ++s) {
    call.ask(s, s,
             {.op = store::Op::describe,
              .serial = capacity != 0 ? shards[s]->number : 0,
              .size = settings[0],
              .start = settings[1],
              .length = capacity});
  }
  try {
    call.run<store::Slot>([&](std::uint32_t s, std::uint32_t, const store::Slot& description) {
      std::vector<std::uint64_t>& each = figures[shards[s]->number];
      each.assign(description.begin(), description.end());
      each.push_back(call.shards[s].answer.free);
    });
  } catch (const StoreCall::TimedOut&) {
    return {};
  }
  return std::pair(std::move(figures), std::move(call.failures));
}

// The digest that a range of one shard has been listed up to, and the upper half that ends it.
using ListCursor = std::array<std::uint64_t, 3>;

// The next key of each range, and the cursors of the ranges that had one.
std::tuple<std::vector<nb::bytes>, std::vector<ListCursor>, StoreFailures> list_keys(
    StoreSession& session, const StoreShard* shard, const std::vector<ListCursor>& cursors,
    double max_silence) {
  std::vector<store::Listed> listed;
  std::vector<ListCursor> later;
  std::vector<std::array<char, store::max_key_size>> texts(cursors.size());
  std::vector<std::uint32_t> whole;
  StoreCall call(session, {shard}, INFINITY, max_silence);
  for (std::uint32_t i = 0; i < cursors.size(); ++i) {
    call.ask(
        0, i,
        {.digest = {cursors[i][0], cursors[i][1]}, .op = store::Op::next, .size = cursors[i][2]});
  }
  call.run<store::Listed>([&](std::uint32_t, std::uint32_t i, const store::Listed& next) {
    if (next.serial == 0) return;
    later.push_back({next.digest.high, next.digest.low, cursors[i][2]});
    if (next.key_size != 0 && next.key_size <= store::max_key_size) listed.push_back(next);
  });
  Plan data{Opcode::read};
  for (std::uint32_t i = 0; i < listed.size(); ++i) {
    data.pieces.push_back({reinterpret_cast<std::byte*>(texts[i].data()),
                           listed[i].extent.start * store::unit, listed[i].key_size});
    call.ask(0, i, {listed[i].digest, store::Op::confirm, 0, 0, listed[i].serial});
  }
  call.run<store::Entry>(
      [&](std::uint32_t, std::uint32_t i, const store::Entry& entry) {
        if (entry.verdict == store::Verdict::done) whole.push_back(i);
      },
      &data);
  call.hold_gil();
  std::vector<nb::bytes> keys;
  keys.reserve(whole.size());
  for (const std::uint32_t i : whole) keys.emplace_back(texts[i].data(), listed[i].key_size);
  return {std::move(keys), std::move(later), std::move(call.failures)};
}

// A key that a put has twice exists the second time, unless it replaces.
StoreBatch::Outcome outcome_of(const StoreBatch& batch, const StoreBatch::Key& key) {
  if (!key.twin) return key.outcome;
  const StoreBatch::Outcome first = batch.keys[*key.twin].outcome;
  const bool exists = first == StoreBatch::Outcome::done && (batch.flags & store::replace) == 0;
  return exists ? StoreBatch::Outcome::exists : first;
}

// Call once, when the batch is over.
void count_batch(StoreSession& session, const StoreBatch& batch) {
  using enum StoreBatch::Outcome;
  if (batch.verb == StoreBatch::Verb::look_up || batch.verb == StoreBatch::Verb::remove) return;
  StoreCounters& counters = session.counters;
  for (const StoreBatch::Key& key : batch.keys) {
    const StoreBatch::Outcome outcome = outcome_of(batch, key);
    if (batch.verb == StoreBatch::Verb::put) {
      counters.stored += key.outcome == done ? 1 : 0;
      counters.not_stored += outcome != done && outcome != exists ? 1 : 0;
      counters.bytes_written += key.outcome == done ? key.buffer_size : 0;
    } else if (outcome == done) {
      ++counters.hits;
      counters.bytes_read += (Span{0, key.size} & Span{key.offset, key.buffer_size}).size;
    } else {
      ++counters.misses;
      counters.mismatched += outcome == wrong_tag ? 1 : 0;
    }
  }
  counters.evicted += batch.evicted;
  counters.overwritten += batch.overwritten;
  counters.single_copies += batch.single_copies;
}

template <typename Convert>
AnyList results_of(const StoreBatch& batch, Convert convert) {
  auto list = nb::steal<nb::list>(PyList_New(std::ssize(batch.keys)));
  if (!list.is_valid()) throw nb::python_error();
  for (Py_ssize_t i = 0; const StoreBatch::Key& key : batch.keys) {
    nb::object result = convert(key, i);
    PyList_SET_ITEM(list.ptr(), i++, result.release().ptr());
  }
  return list;
}

void bind_store_batch(nb::module_& m) {
  using Key = StoreBatch::Key;
  using Numbers = std::vector<std::uint64_t>;
  using Sequence = Typed<"list[typing.Any] | tuple[typing.Any, ...]">;
  nb::class_<StoreBatch>(m, "StoreBatch")
      .def(
          "__init__",
          [](StoreBatch* self, int verb, Sequence keys, std::uint8_t flags, bool named) {
            if (!PyList_Check(keys.ptr()) && !PyTuple_Check(keys.ptr())) throw nb::type_error();
            new (self) StoreBatch(static_cast<StoreBatch::Verb>(verb), keys, flags, named);
          },
          "verb"_a, "keys"_a, "flags"_a, "named"_a)
      .def("__len__", [](const StoreBatch& self) { return self.keys.size(); })
      .def("take_buffers", &StoreBatch::take_buffers, "buffers"_a, "must_be_apart"_a,
           "block_size"_a)
      .def("take_rows", &StoreBatch::take_rows, "rows"_a, "block_size"_a)
      .def("take_addresses", &StoreBatch::take_addresses, "addresses"_a, "sizes"_a)
      .def(
          "set_offsets",
          [](StoreBatch& self, const Numbers& offsets) {
            for (std::size_t i = 0; Key& key : self.keys) key.offset = offsets.at(i++);
          },
          "offsets"_a)
      .def(
          "set_tags",
          [](StoreBatch& self, const Numbers& tags) {
            for (std::size_t i = 0; Key& key : self.keys) key.tag = tags.at(i++ % tags.size());
          },
          "tags"_a)
      .def_rw("copies", &StoreBatch::copies)
      .def_ro("must_reach_all", &StoreBatch::must_reach_all)
      .def(
          "find",
          [](const StoreBatch& self, int outcome) {
            const auto found = std::ranges::find_if(self.keys, [&](const Key& key) {
              return !key.twin && key.outcome == static_cast<StoreBatch::Outcome>(outcome);
            });
            return found != self.keys.end() ? found - self.keys.begin() : -1;
          },
          "outcome"_a)
      .def(
          "sizes_of",
          [](const StoreBatch& self, std::size_t place) {
            return std::pair(self.keys.at(place).size, self.keys.at(place).buffer_size);
          },
          "place"_a)
      .def(
          "outcomes",
          [](const StoreBatch& self, const Typed<"tuple[typing.Any, ...]", nb::tuple>& table) {
            return results_of(self, [&](const Key& key, Py_ssize_t) -> nb::object {
              return table[static_cast<std::size_t>(outcome_of(self, key))];
            });
          },
          "table"_a)
      .def("sizes",
           [](const StoreBatch& self) {
             return results_of(self, [](const Key& key, Py_ssize_t) -> nb::object {
               if (key.outcome != StoreBatch::Outcome::done) return nb::none();
               return nb::int_(key.size);
             });
           })
      .def("values", [](const StoreBatch& self) {
        return results_of(self, [&](const Key& key, Py_ssize_t i) -> nb::object {
          if (key.outcome != StoreBatch::Outcome::done) return nb::none();
          return self.values.at(i);
        });
      });
}

}  // namespace

void bind_store(nb::module_& m) {
  bind_store_batch(m);
  nb::class_<StoreShard>(m, "StoreShard")
      .def(nb::init<nb::object, std::uint32_t, std::uint32_t, std::array<std::uint32_t, 4>>(),
           "remote"_a, "number"_a, "distance"_a, "domains"_a)
      .def_rw("free", &StoreShard::free)
      .def_static("room_in", store::room_in, "size"_a)
      .def_static("cost_of", store::cost_of, "key_size"_a, "length"_a);
  nb::class_<StoreSession>(m, "StoreSession")
      .def(nb::init<>())
      .def_rw("newest_shard", &StoreSession::newest_shard)
      .def_rw("epoch", &StoreSession::epoch)
      .def("run", run_batch, "batch"_a, "shards"_a, "capacity"_a, "is_all_given"_a,
           "free_elsewhere"_a, "seconds"_a, "max_silence"_a)
      .def("describe", describe_shards, "shards"_a, "capacity"_a, "settings"_a, "seconds"_a,
           "max_silence"_a)
      .def("list_keys", list_keys, "shard"_a, "cursors"_a, "max_silence"_a)
      .def("count", count_batch, "batch"_a)
      .def("counters", [](const StoreSession& self) { return to_dict(self.counters); });
}

}  // namespace softub::python
