#pragma once

// The shim comes first in every process's symbol search, so it shows only what it overrides.
#define SOFTUB_EXPORT __attribute__((visibility("default")))
