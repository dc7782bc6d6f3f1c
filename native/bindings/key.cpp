// A fabric key, for what Python sends and stores outside UB. The secret stays on this side.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/common.hpp"
#include "device/config/key_file.hpp"

namespace softub::python {
namespace {

constexpr std::size_t message_salt_size = 32;
// Each message has a key of its own.
constexpr std::array<std::byte, gcm_iv_size> only_iv{};

Gcm cipher_for(const FabricKey& key, ByteView message) {
  return {key.cipher, key.derive("messages", message.first(message_salt_size))};
}

nb::bytes seal_message(const KeyHandle& self, const nb::bytes& place, const nb::bytes& plain) {
  Bytes message(message_salt_size + plain.size() + icv_size);
  checked(getentropy(message.data(), message_salt_size), "reading the system's random source");
  cipher_for(*self.key, message.view())
      .seal(only_iv, view_of(place), {view_of(plain)}, message.data() + message_salt_size);
  return nb::bytes(message.data(), message.size());
}

std::optional<nb::bytes> unseal_message(const KeyHandle& self, const nb::bytes& place,
                                        const nb::bytes& sealed) {
  if (sealed.size() < message_salt_size + icv_size) return {};
  Bytes message(view_of(sealed));
  const ByteSpan body = message.span().subspan(message_salt_size);
  if (!cipher_for(*self.key, message.view()).open(only_iv, view_of(place), body)) return {};
  return nb::bytes(body.data(), body.size() - icv_size);
}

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
      .def("seal", seal_message)
      .def("unseal", unseal_message)
      .def_prop_ro("id", [](const KeyHandle& self) { return self.key->id; })
      .def_prop_ro("library",
                   [](const KeyHandle& self) { return Gcm(self.key->cipher, {}).library(); })
      .def_prop_ro("path", [](const KeyHandle& self) {
        return nb::steal<nb::str>(PyUnicode_DecodeFSDefault(self.key->path.c_str()));
      });
  device.def_prop_ro("key", [](const DeviceHandle& self) { return handle_of(self.key); });
}

}  // namespace softub::python
