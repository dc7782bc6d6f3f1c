// A device's groups, asynchronous events and failures on demand.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/common.hpp"
#include "device/config/text.hpp"

namespace softub::python {
namespace {

std::uint32_t add_group(DeviceHandle& self, bool by_hint) {
  const Guard guard = self.device->lock();
  const std::uint32_t id = self.device->fresh_id();
  self.device->inboxes().add_group({{.id = id, .events = self.events}, by_hint});
  return id;
}

void remove_group(DeviceHandle& self, std::uint32_t id) {
  if (const Guard guard = self.device->lock_anyway()) self.device->inboxes().remove(id);
}

// Pairs of a type and an id: all that are waiting, as soon as there is one.
Typed<"list[tuple[int, int]]", nb::list> take_events(DeviceHandle& self,
                                                     std::optional<double> seconds) {
  const std::shared_ptr<AsyncEvents> events = self.listen();
  std::vector<AsyncEvent> taken;
  const auto any = [&] { return events->size() != 0; };
  wait_interruptibly(*self.device, seconds, [&](Guard& guard, Instant until) {
    self.device->wait(guard, any, until);
    // A signal handler that raises loses none, since it runs only after an attempt has failed.
    while (const auto event = events->pop()) taken.push_back(*event);
    return !taken.empty();
  });
  nb::list result;
  for (const AsyncEvent& event : taken) {
    result.append(nb::make_tuple(static_cast<int>(event.type), event.id));
  }
  return result;
}

void inject(DeviceHandle& self, const std::string& rules) {
  std::vector<InjectionRule> parsed;
  read_setting("inject", rules, [&](const std::string& text) { parsed = parse_injection(text); });
  const Guard guard = self.device->lock();
  self.device->injector().add(parsed);
}

}  // namespace

const std::shared_ptr<AsyncEvents>& DeviceHandle::listen() {
  const Guard guard = device->lock();
  if (!events) {
    events = make_fork_safe<AsyncEvents>();
    device->subscribe(events);
  }
  return events;
}

void bind_control(nb::module_& m, nb::class_<DeviceHandle>& device) {
  m.def("check_injection", [](const std::string& rules) {
    read_setting("inject", rules, [](const std::string& text) { parse_injection(text); });
  });
  device.def("add_group", add_group)
      .def("remove_group", remove_group)
      .def("take_events", take_events, "seconds"_a.none())
      .def("events_fileno", [](DeviceHandle& self) { return self.listen()->fd(); })
      .def("inject", inject);
}

}  // namespace softub::python
