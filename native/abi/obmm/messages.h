#pragma once

#include "keeper.h"

// VERSION in src/softub/memory/_keeper.py.
enum { kKeeperVersion = 1 };

// By SOFTUB_OBMM_STRICT.
enum obmm_strictness { kLenient, kReporting, kAborting, kMisspelt };
enum obmm_strictness obmm_strictness(void);

// Passes on what an answer has to say. Returns 0, or -1 with errno if it is a failure.
int obmm_judge(const char* call, const struct obmm_answer* answer);
