#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace softub {

// A call that the device refuses. How a posted request fares is in its Completion instead.
class Error : public std::runtime_error {
 public:
  enum Kind : std::uint8_t { closed, inherited, setting, limit, in_use, invalid };

  Error(Kind what_kind, const std::string& message)
      : std::runtime_error(message), kind(what_kind) {}

  Kind kind;
};

}  // namespace softub
