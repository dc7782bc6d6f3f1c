#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "protocol/base/bytes.hpp"

#define REQUIRE(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "broken: %s\n", #condition), std::abort()))

namespace softub::fuzz {

// Each is an allocation of its exact size, so that ASan sees a read past its end.
using Buffer = std::vector<std::byte>;

void packets(FuzzedDataProvider& input);
void endpoints(FuzzedDataProvider& input);
void settings(FuzzedDataProvider& input);
void shards(FuzzedDataProvider& input);

}  // namespace softub::fuzz
