#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/common.hpp"
#include "bindings/gil.hpp"
#include "device/drivers/live_driver.hpp"
#include "device/window/cached_window.hpp"
#include "device/window/follower.hpp"

namespace softub::python {
namespace {

// Copies, offset and size.
using GivenExtent = std::tuple<std::vector<const Remote*>, std::uint64_t, std::uint64_t>;

// A window's bytes as a buffer, which keeps `owner` alive and so the window working.
struct View {
  nb::object owner;
  std::shared_ptr<Window> window;
  bool writable = false;
};

// Pages that stay in a cache until this is released.
struct Held {
  std::shared_ptr<void> pin;
};

int get_window_buffer(PyObject* self, Py_buffer* buffer, int flags) {
  const View& view = *nb::inst_ptr<View>(self);
  const ByteSpan bytes = view.window->area()[view.window->bytes()];
  return PyBuffer_FillInfo(buffer, self, bytes.data(), std::ssize(bytes), view.writable ? 0 : 1,
                           flags);
}

Extent to_extent(const GivenExtent& given) {
  const auto& [copies, offset, size] = given;
  Extent extent{.size = size};
  for (const Remote* copy : copies) {
    extent.copies.push_back({copy->open_target(), copy->address + offset});
  }
  return extent;
}

std::vector<Extent> to_extents(const std::vector<GivenExtent>& given) {
  std::vector<Extent> extents(given.size());
  std::ranges::transform(given, extents.begin(), to_extent);
  return extents;
}

Range range_in(const Window& window, std::uint64_t offset, std::uint64_t size) {
  const Range all = window.bytes();
  return Range{all.begin + offset, all.begin + offset + size} & all;
}

// Lets signal handlers run now and then, in a call that has released the GIL.
Window::Pause heeding_signals() {
  return [due = monotonic_now() + 50ms]() mutable {
    if (monotonic_now() < due) return;
    run_signal_handlers();
    due = monotonic_now() + 50ms;
  };
}

// Any call may wait for the window's lock, which is held across requests.
using Unlocked = nb::call_guard<ReleaseGil>;

template <void (Window::*call)(Range, const Window::Pause&)>
void on_range(Window& self, std::uint64_t offset, std::uint64_t size) {
  (self.*call)(range_in(self, offset, size), heeding_signals());
}

Typed<"tuple[int, int, bool, int, int, int, int] | str | None", nb::object> failure(Window& self) {
  std::optional<WindowFailure> found;
  {
    const ReleaseGil unlocked;
    found = self.failure();
  }
  if (!found) return nb::object(nb::none());
  if (!found->message.empty()) return nb::object(nb::str(found->message.c_str()));
  return nb::object(nb::make_tuple(static_cast<int>(found->status), static_cast<int>(found->loss),
                                   found->writing, found->tpg / Layout::max_copies,
                                   found->tpg % Layout::max_copies,
                                   found->range.begin - self.bytes().begin, found->range.size()));
}

void bind_common(nb::module_& m) {
  static const std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_window_buffer)}, {0, nullptr}}};
  const nb::class_<View> view(m, "WindowView", nb::type_slots(slots.data()),
                              nb::sig("class WindowView(typing_extensions.Buffer)"));
  nb::class_<Forwarding>(m, "Forwarding")
      .def("set", [](Forwarding& self, std::size_t index,
                     const GivenExtent& extent) { self.set(index, to_extent(extent)); })
      .def("set_moving", &Forwarding::set_moving)
      .def(
          "room", [](Forwarding& self)->Typed<"memoryview", nb::object> {
            const ByteSpan room = self.room();
            static char none;
            char* data = room.empty() ? &none : reinterpret_cast<char*>(room.data());
            return nb::steal(PyMemoryView_FromMemory(data, std::ssize(room), PyBUF_WRITE));
          },
          "It is valid while this is kept.")
      .def("keep", &Forwarding::keep);
  nb::class_<Window>(m, "Window")
      .def("make_forwarding", &Window::make_forwarding)
      .def("forward_by", &Window::forward_by)
      .def("show_kept", &Window::show_kept, Unlocked())
      .def("view", [](std::shared_ptr<Window> self, nb::object owner,
                      bool writable) { return View{std::move(owner), std::move(self), writable}; })
      .def_prop_ro("address",
                   [](Window& self) {
                     return reinterpret_cast<std::uintptr_t>(self.area().data()) +
                            self.bytes().begin;
                   })
      .def(
          "prefetch",
          [](Window& self, std::uint64_t offset, std::uint64_t size, bool writing) {
            self.prefetch(range_in(self, offset, size), writing, heeding_signals());
          },
          Unlocked())
      .def("flush", on_range<&Window::flush>, Unlocked())
      .def("invalidate", on_range<&Window::invalidate>, Unlocked())
      .def("evict", on_range<&Window::evict>, Unlocked())
      .def("has_lost_stores", &Window::has_lost_stores, Unlocked())
      .def("mark", &Window::mark)
      .def(
          "confirm",
          [](Window& self, std::uint64_t offset, std::uint64_t size, std::uint64_t mark) {
            self.confirm(range_in(self, offset, size), mark, heeding_signals());
          },
          Unlocked())
      .def("failure", failure)
      .def("explain_refusal", &Window::explain_refusal)
      .def("explain_closing", &Window::explain_closing)
      .def("take_touches", &Window::take_touches, Unlocked())
      .def("counters",
           [](Window& self) {
             Window::Counters copy;
             {
               const ReleaseGil unlocked;
               copy = self.counters();
             }
             return to_dict(copy);
           })
      .def(
          "close", [](Window& self) { self.close(heeding_signals()); }, Unlocked())
      .def(
          "retire", [](Window& self, bool writable) { self.retire(writable, heeding_signals()); },
          Unlocked())
      .def(
          "close_heir", [](Window& self) { return self.close_heir(heeding_signals()); },
          Unlocked());
}

void bind_coherent(nb::module_& m) {
  nb::class_<CoherentWindow, Window>(m, "CoherentWindow")
      .def_static("obstacle",
                  [](DeviceHandle& device, const GivenExtent& extent) {
                    const char* found = CoherentWindow::obstacle(*device.device, to_extent(extent));
                    return found != nullptr ? std::optional(found) : std::nullopt;
                  })
      .def_static("open",
                  [](DeviceHandle& device, const std::vector<GivenExtent>& extents, bool writable,
                     bool shares, std::uint64_t max_resident) {
                    return CoherentWindow::open(device.device, to_extents(extents),
                                                {writable, shares, max_resident});
                  })
      .def("is_shared", &CoherentWindow::is_shared);
}

void bind_cached(nb::module_& m) {
  nb::class_<Held>(m, "HeldPages").def("release", [](Held& self) { self.pin.reset(); });
  nb::class_<CachedWindow, Window>(m, "CachedWindow")
      .def_static("can_page",
                  [](DeviceHandle& device) {
                    return dynamic_cast<LiveDriver*>(&device.device->driver()) != nullptr;
                  })
      .def_static("open",
                  [](DeviceHandle& device, const std::vector<GivenExtent>& extents, bool paged,
                     bool strict, std::uint64_t max_resident) {
                    return CachedWindow::open(device.device, to_extents(extents),
                                              {paged, strict, max_resident});
                  })
      .def(
          "unflushed",
          [](CachedWindow& self, std::uint64_t offset, std::uint64_t size) {
            const Range found = self.unflushed(range_in(self, offset, size), heeding_signals());
            return std::pair(found.begin - self.bytes().begin, found.size());
          },
          Unlocked())
      .def(
          "revert",
          [](CachedWindow& self, std::uint64_t offset, std::uint64_t size) {
            self.revert(range_in(self, offset, size));
          },
          Unlocked())
      .def(
          "pin",
          [](CachedWindow& self, std::uint64_t offset, std::uint64_t size, bool writing) {
            return Held{self.pin(range_in(self, offset, size), writing, heeding_signals())};
          },
          Unlocked())
      .def(
          "set_rights",
          [](CachedWindow& self,
             const std::vector<std::tuple<std::uint64_t, std::uint64_t, bool>>& given) {
            std::vector<CachedWindow::Right> rights;
            rights.reserve(given.size());
            for (const auto& [offset, size, writing] : given) {
              rights.push_back({range_in(self, offset, size), writing});
            }
            self.set_rights(std::move(rights));
          },
          Unlocked())
      .def(
          "take_trespass",
          [](CachedWindow& self) -> std::optional<std::pair<std::int64_t, bool>> {
            const auto found = self.take_trespass();
            if (!found) return {};
            return std::pair<std::int64_t, bool>(found->at - self.bytes().begin, found->writing);
          },
          Unlocked())
      .def(
          "begin_move",
          [](CachedWindow& self, std::size_t index) { self.begin_move(index, heeding_signals()); },
          Unlocked())
      .def(
          "end_move",
          [](CachedWindow& self, std::size_t index, const std::optional<GivenExtent>& given) {
            auto moved = given ? std::optional(to_extent(*given)) : std::nullopt;
            const ReleaseGil unlocked;
            self.end_move(index, std::move(moved));
          },
          "index"_a, "moved"_a.none())
      .def("lost", &CachedWindow::lost, Unlocked());
}

void bind_follower(nb::module_& m) {
  using GivenPart = std::tuple<std::shared_ptr<Window>, std::size_t, GivenExtent>;
  using GivenForwarded = std::tuple<std::shared_ptr<Forwarding>, std::size_t, GivenExtent>;
  nb::class_<Follower>(m, "Follower")
      .def_static(
          "start",
          [](DeviceHandle& device, const std::vector<GivenPart>& given,
             const std::vector<GivenForwarded>& closed, const Remote& target,
             const Remote* source) {
            std::vector<Follower::Part> parts;
            for (const auto& [window, index, successor] : given) {
              auto coherent = std::dynamic_pointer_cast<CoherentWindow>(window->shared_from_this());
              if (!coherent) throw Error(Error::invalid, "only a coherent window has a follower");
              parts.push_back({std::move(coherent), index, to_extent(successor)});
            }
            std::vector<Follower::ForwardedPart> forwarded;
            forwarded.reserve(closed.size());
            for (const auto& [forwarding, index, successor] : closed) {
              forwarded.push_back({forwarding, index, to_extent(successor)});
            }
            const auto place = [](const Remote& signal) {
              return Extent::Copy{signal.open_target(), signal.address};
            };
            return make_fork_safe<Follower>(
                device.device, std::move(parts), std::move(forwarded), place(target),
                source != nullptr ? std::optional(place(*source)) : std::nullopt);
          },
          "device"_a, "parts"_a, "closed"_a, "target"_a, "source"_a.none())
      .def("has_left", &Follower::has_left)
      .def("finish", &Follower::finish, Unlocked());
}

}  // namespace

std::byte* borrow_from_window(ByteSpan memory, bool writable, std::shared_ptr<void>& keep) {
  const WindowPart part = find_window(memory);
  if (!part.window) return memory.data();
  if (part.range.size() != memory.size()) {
    throw Error(Error::invalid, "a buffer reaches past the end of the window that it is in");
  }
  const ReleaseGil unlocked;
  Window::Loan loan = part.window->lend(part.range, writable, heeding_signals());
  if (loan.data == nullptr) {
    throw Error(Error::closed,
                "the buffer is in a window that has failed; the window's flush() says why");
  }
  keep = std::move(loan.keep);
  return loan.data;
}

void bind_window(nb::module_& m) {
  bind_common(m);
  bind_coherent(m);
  bind_cached(m);
  bind_follower(m);
}

}  // namespace softub::python
