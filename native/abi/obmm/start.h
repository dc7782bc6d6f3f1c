#pragma once

#include <time.h>

// The seconds that a keeper has to start, and to greet. They outlast the grace.
time_t obmm_keeper_timeout(void);

// Runs src/softub/_coord/_keeper_main.py, as _child.py beside it would. Returns 0, or -1 with
// errno.
int obmm_start_keeper(const char* call, const char* host);
