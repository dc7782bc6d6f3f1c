// The file that `softub keygen` writes. It is read here so that C programs read it too.
#pragma once

#include <optional>

#include "protocol/cip/key.hpp"

namespace softub {

// Each throws Error::setting, and no message of theirs has any of the text.
SharedKey parse_key(std::string_view text, const std::string& path);
// The key in the file that is `given`, or else in that of SOFTUB_KEY. Null if they name none.
SharedKey read_key(const std::optional<std::string>& given);

}  // namespace softub
