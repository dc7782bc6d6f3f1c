// The text that people give a device. `address` is left out, since it would ask for a host's name.
#include "device/config/settings.hpp"

#include "device/config/key_file.hpp"
#include "device/error.hpp"
#include "fuzz.hpp"

namespace softub::fuzz {

void settings(FuzzedDataProvider& input) {
  const std::string name =
      input.PickValueInArray({"key", "faults", "inject", "timeout", "max_registered", "moderation",
                              "queue_depth", "capture_limits", "fabric", "path", "trusted"});
  const std::string text = input.ConsumeRemainingBytesAsString();
  try {
    if (name == "key") {
      parse_key(text, "a.key");
    } else {
      Settings::read({{name, text}}, false);
    }
  } catch (const Error& error) {
    REQUIRE(error.kind == Error::setting);
  }
}

}  // namespace softub::fuzz
