#include "device/fabric/nic.hpp"

#include <fcntl.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "bindings/common.hpp"
#include "bindings/gil.hpp"

namespace softub::python {
namespace {

struct NicHandle {
  Nic& own() const {
    if (stamp.inherited()) throw Error(Error::inherited, "the NIC was inherited through fork()");
    return *nic;
  }

  std::shared_ptr<Nic> nic;
  ForkStamp stamp;
};

// `given` has the settings of a device, and `prefixes` those that are to lead here.
void init_nic(NicHandle* self, int tun, const std::map<std::string, std::string>& given,
              const std::string& prefixes, std::uint32_t npi, std::uint8_t service_level) {
  Fd own(checked(fcntl(tun, F_DUPFD_CLOEXEC, 0), "keeping a TUN interface"));
  Settings settings = Settings::read(given);
  settings.placement["ip"] = prefixes;
  settings.placement["npi"] = std::to_string(npi);
  settings.while_waiting = run_signal_handlers;
  const ReleaseGil unlocked;
  new (self) NicHandle{
      make_fork_safe<Nic>(std::move(own), attach_to_fabric(settings), npi, service_level)};
}

}  // namespace

void bind_nic(nb::module_& m) {
  nb::class_<NicHandle>(m, "Nic")
      .def("__init__", init_nic)
      .def_prop_ro("mtu", [](const NicHandle& self) { return self.nic->terms.mtu; })
      .def_prop_ro("state",
                   [](const NicHandle& self) {
                     static constexpr std::array names = {"running", "closed", "fabric_gone",
                                                          "interface_gone"};
                     return names.at(static_cast<std::size_t>(self.own().state()));
                   })
      .def("fileno", [](const NicHandle& self) { return self.own().stopped_fd(); })
      .def("counters", [](const NicHandle& self) { return to_dict(self.own().counters()); })
      .def("close", [](const NicHandle& self) {
        const ReleaseGil unlocked;
        if (!self.stamp.inherited()) self.nic->close();
      });
}

}  // namespace softub::python
