#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace softub {

// A call that the device refuses. How a posted request fares is in its Completion instead.
class Error : public std::runtime_error {
 public:
  enum Kind : std::uint8_t {
    closed,
    inherited,
    setting,
    limit,
    in_use,
    invalid,
    unsupported,
    failed
  };

  Error(Kind what_kind, const std::string& message, std::string what_cause = {})
      : std::runtime_error(message), kind(what_kind), cause(std::move(what_cause)) {}

  Kind kind;
  // For Python, where the kind says too little: "untrusted", or the name of the exception with
  // which a fabric refused a device.
  std::string cause;
};

}  // namespace softub
