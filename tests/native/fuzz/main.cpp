// The native targets are one program, so the core is compiled once. TARGET names the one to run.
#include <map>
#include <string>

#include "fuzz.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace softub::fuzz;
  static const auto target = std::map<std::string, void (*)(FuzzedDataProvider&)>{
      {"packets", packets},
      {"endpoints", endpoints},
      {"settings", settings},
      {"shards", shards}}.at(std::getenv("TARGET"));
  FuzzedDataProvider input(data, size);
  target(input);
  return 0;
}
