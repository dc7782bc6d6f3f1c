#pragma once

// The seconds that a keeper has to start, and to greet.
enum { kKeeperTimeout = 30 };

// Runs src/softub/_coord/_keeper_main.py, as _child.py beside it would. Returns 0, or -1 with
// errno.
int obmm_start_keeper(const char* call, const char* host);
