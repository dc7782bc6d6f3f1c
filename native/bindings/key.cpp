// A fabric key, for what Python sends and stores outside UB. The secret stays on this side.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings/common.hpp"
#include "bindings/sealed_text.hpp"
#include "device/config/key_file.hpp"

namespace softub::python {
namespace {

std::optional<KeyHandle> handle_of(const SharedKey& key) {
  return key ? std::optional(KeyHandle{key}) : std::nullopt;
}

}  // namespace

void bind_key(nb::module_& m, nb::class_<DeviceHandle>& device) {
  nb::class_<KeyHandle>(m, "Key")
      .def_static(
          "read",
          [](const std::optional<std::string>& given) { return handle_of(read_key(given)); },
          nb::arg().none())
      .def_static("check", [](const std::string& text) { parse_key(text, ""); })
      .def("seal", [](const KeyHandle& self, std::string_view place,
                      std::string_view plain) { return seal_text(*self.key, place, plain); })
      .def("unseal", [](const KeyHandle& self, std::string_view place,
                        std::string_view sealed) { return unseal_text(*self.key, place, sealed); })
      .def_prop_ro("id", [](const KeyHandle& self) { return self.key->id; })
      .def_prop_ro("library",
                   [](const KeyHandle& self) { return Gcm(self.key->cipher, {}).library(); })
      .def_prop_ro("path", [](const KeyHandle& self) {
        return nb::steal<nb::str>(PyUnicode_DecodeFSDefault(self.key->path.c_str()));
      });
  device.def_prop_ro("key", [](const DeviceHandle& self) { return handle_of(self.key); });
}

}  // namespace softub::python
