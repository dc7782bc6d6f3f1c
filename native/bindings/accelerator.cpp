#include <nanobind/stl/pair.h>

#include "accelerator/copier.hpp"
#include "bindings/common.hpp"
#include "bindings/gil.hpp"
#include "device/direct/lease.hpp"

namespace softub::python {
namespace {

// Giving such memory back waits for the program's kernels, so it lets go of the GIL.
Buffer buffer_of(std::shared_ptr<std::byte> memory, std::size_t size) {
  const ByteSpan bytes(memory.get(), size);
  const auto release = [memory = std::move(memory)](std::byte*) mutable {
    const ReleaseGil unlocked;
    memory.reset();
  };
  return {.bytes = bytes, .writable = true, .memory = {bytes.data(), std::move(release)}};
}

Buffer allocate_on_accelerator(std::uint32_t number, std::size_t size) {
  std::shared_ptr<std::byte> memory;
  {
    const ReleaseGil unlocked;
    Accelerator& owner = accelerator(number);
    memory = {owner.allocate(size), [&owner](std::byte* unwanted) { owner.free(unwanted); }};
  }
  Buffer buffer = buffer_of(std::move(memory), size);
  buffer.is_allocated = true;
  return buffer;
}

Buffer allocate_pinned_for(std::uint32_t number, std::size_t size) {
  const ReleaseGil unlocked;
  std::shared_ptr<std::byte> memory = allocate_pinned(accelerator(number), size);
  return {.bytes = {memory.get(), size}, .writable = true, .memory = std::move(memory)};
}

// Tagged, if the range is all one accelerator's memory.
std::uintptr_t find_address(std::uintptr_t address, std::size_t size) {
  const Placement place = Placements().find(address, size);
  return place.kind == Placement::accelerator
             ? reinterpret_cast<std::uintptr_t>(tagged(place.number, address))
             : 0;
}

// The view, or why there can be none, or nothing if the Home no longer allows it.
Typed<"Buffer | str | None", nb::object> view_remote(const Remote& remote, std::uint64_t offset,
                                                     std::uint64_t size) {
  remote.open_target();
  const std::shared_ptr<Lease> lease = remote.lease;
  const char* obstacle = "the import is on the wire path";
  std::shared_ptr<std::byte> memory;
  if (lease) {
    const ReleaseGil unlocked;
    obstacle = lease->view_obstacle();
    const Guard guard = remote.device->lock();
    if (obstacle == nullptr) memory = lease->view(remote.address + offset, size);
  }
  if (obstacle != nullptr) return nb::object(nb::str(obstacle));
  return memory ? nb::cast(buffer_of(std::move(memory), size)) : nb::object(nb::none());
}

void copy_many(const Typed<"typing.Iterable[tuple[typing.Any, typing.Any]]", nb::iterable>& pairs) {
  Accelerated accelerated;
  std::vector<Pin> pins;
  const auto take = [&](nb::handle data, bool writable, std::vector<ByteSpan>& spans) {
    const auto add = [&](nb::handle buffer) {
      const Pin& pin = pins.emplace_back(Pin::take(buffer, writable, false, &accelerated));
      if (pin.size() != 0) spans.emplace_back(pin.data(), pin.size());
      return pin.size();
    };
    if (!PyList_Check(data.ptr())) return add(data);
    std::size_t size = 0;
    for (const nb::handle buffer : nb::tuple(data)) size += add(buffer);
    return size;
  };
  std::vector<ByteSpan> targets;
  std::vector<ByteSpan> sources;
  for (const nb::handle pair : pairs) {
    const std::size_t room = take(pair[0], true, targets);
    if (room != take(pair[1], false, sources)) throw nb::value_error("the sizes of a copy differ");
  }
  std::vector<Copy> copies;
  for (auto to = targets.begin(), from = sources.begin(); to != targets.end();) {
    const std::size_t size = std::min(to->size(), from->size());
    append_joined(copies, {to->data(), from->data(), size});
    *to = to->subspan(size);
    *from = from->subspan(size);
    if (to->empty()) ++to;
    if (from->empty()) ++from;
  }
  accelerated.wait();
  const ReleaseGil unlocked;
  copy_anywhere(copies);
}

}  // namespace

void pause_for_streams(std::uint32_t rounds) {
  constexpr std::uint32_t rounds_of_spinning = 200;
  if (rounds < rounds_of_spinning) return std::this_thread::yield();
  std::this_thread::sleep_for(StreamOrder::poll_interval);
}

void Accelerated::wait() {
  constexpr std::uint32_t rounds_between_signals = 512;
  const std::unique_ptr<StreamOrder> awaited = mark();
  const ReleaseGil unlocked(awaited != nullptr);
  for (std::uint32_t rounds = 1; awaited && !awaited->has_passed(); ++rounds) {
    pause_for_streams(rounds);
    if (rounds % rounds_between_signals == 0) run_signal_handlers();
  }
}

void bind_accelerator(nb::module_& m) {
  m.def("allocate_on_accelerator", allocate_on_accelerator, "number"_a, "size"_a);
  m.def("allocate_pinned", allocate_pinned_for, "number"_a, "size"_a);
  m.def(
      "accelerator_capacity",
      [](std::uint32_t number) {
        const ReleaseGil unlocked;
        return accelerator(number).capacity();
      },
      "number"_a);
  m.def("find_accelerator_address", find_address, "address"_a, "size"_a);
  m.def("view_remote", view_remote, "remote"_a, "offset"_a, "size"_a);
  m.def("copy_many", copy_many, "pairs"_a);
  m.def(
      "wait_for_stream",
      [](std::uint32_t number, std::uintptr_t stream) {
        Accelerated accelerated;
        accelerated.follow(tagged(accelerator(number).number, 0), stream);
        accelerated.wait();
      },
      "number"_a, "stream"_a);

  struct StreamHandle {
    std::shared_ptr<Stream> stream;
  };
  nb::class_<StreamHandle>(m, "Stream")
      .def(
          "__init__",
          [](StreamHandle* self, std::uint32_t number) {
            new (self) StreamHandle{accelerator(number).make_stream(Stream::Use::staging)};
          },
          "number"_a)
      .def_prop_ro("handle", [](const StreamHandle& self) { return self.stream->handle(); });
}

}  // namespace softub::python
