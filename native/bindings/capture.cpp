// Captures of a network's ports, and the totals of any capture.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/network.hpp"
#include "carriers/capture/port_capture.hpp"
#include "device/config/settings.hpp"
#include "device/config/text.hpp"

namespace softub::python {
namespace {

struct CaptureHandle {
  void close() {
    if (!capture || stamp.inherited()) return;
    // Let go of last, so that the network does not wait for the disk.
    const std::shared_ptr<PortCapture> closing = std::move(capture);
    const std::shared_ptr<LiveNetwork> running = live.lock();
    const Guard guard = running ? running->lock() : Guard();
    simulation->network.remove_capture(*closing);
  }

  std::shared_ptr<Simulation> simulation;
  std::weak_ptr<LiveNetwork> live;
  std::shared_ptr<PortCapture> capture;
  ForkStamp stamp;
};

CaptureLimits limits_from(const std::string& text) {
  CaptureLimits limits;
  read_setting("capture limits", text, [&](const auto& t) { limits = parse_capture_limits(t); });
  return limits;
}

std::string path_from(const nb::bytes& path) { return {path.c_str(), path.size()}; }

// `ports` has each one's name and description.
void init_capture(CaptureHandle* self, const NetworkHandle& network, const nb::bytes& path,
                  const std::string& limits,
                  const std::map<PortCapture::Place, std::pair<std::string, std::string>>& ports,
                  bool conceal) {
  std::map<PortCapture::Place, CaptureFile::Interface> interfaces;
  for (const auto& [place, text] : ports) interfaces[place] = {text.first, text.second};
  const auto pace = network.live ? CaptureFile::Pace::live : CaptureFile::Pace::virtual_time;
  const auto capture = std::make_shared<PortCapture>(path_from(path), limits_from(limits), pace,
                                                     interfaces, conceal);
  const Guard guard = network.lock();
  network.network().add_capture(capture);
  new (self) CaptureHandle{network.simulation, network.live, capture};
}

CounterDict capture_totals(const nb::bytes& path) {
  const CaptureTotals totals = CaptureFile::totals(path_from(path));
  nb::dict result;
  result["interfaces"] = totals.interfaces;
  result["packets"] = totals.packets;
  result["dropped"] = totals.dropped;
  result["bytes"] = totals.bytes;
  result["full"] = totals.full;
  return result;
}

}  // namespace

void bind_capture(nb::module_& m) {
  m.def("capture_totals", capture_totals);
  m.def("check_capture_limits", [](const std::string& text) { limits_from(text); });
  nb::class_<CaptureHandle>(m, "PortCapture")
      .def("__init__", init_capture)
      .def("flush",
           [](CaptureHandle& self) {
             if (self.capture && !self.stamp.inherited()) self.capture->flush();
           })
      .def_prop_ro("ended", [](CaptureHandle& self) { return !self.capture; })
      .def("close", &CaptureHandle::close);
}

}  // namespace softub::python
