// Text under a fabric key, for what travels or rests outside UB packets.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "protocol/cip/key.hpp"

namespace softub::python {

// One line, which can be unsealed only with this key and for the same `place`.
std::string seal_text(const FabricKey& key, std::string_view place, std::string_view plain);
std::optional<std::string> unseal_text(const FabricKey& key, std::string_view place,
                                       std::string_view sealed);

}  // namespace softub::python
