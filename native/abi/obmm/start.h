#pragma once

// The seconds that a keeper has to start, and to greet.
enum { kPatience = 30 };

// Runs src/softub/memory/_keeper_main.py. Returns 0, or -1 with errno.
int obmm_start_keeper(const char* call, const char* host);
