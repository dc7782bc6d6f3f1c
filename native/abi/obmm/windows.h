// O_SYNC mappings. Each is a coherent window, whose addresses stay taken until all its pages have
// been unmapped. All but `obmm_may_have_windows` and `obmm_end_windows` need the lock.
#pragma once

#include "keeper.h"
#include "mappings.h"

// Takes over the reserved addresses at `start`, with the ticket in `answer`. Returns 0, or -1 with
// errno.
int obmm_open_window(struct obmm_mapping* mapping, void* start, size_t length, bool writable,
                     const struct obmm_answer* answer);
// Whether the process has ever tried that.
bool obmm_may_have_windows(void);

// Before a range is unmapped, or else `replaced` by another mapping: closes the windows that have
// no page outside it, and writes back the pages that others have inside. Returns 0, or -1 with
// errno and nothing changed.
int obmm_vacate(const char* call, const void* address, size_t length, bool replaced);
// munmap, but for the addresses of windows.
int obmm_unmap_around_windows(void* address, size_t length);
// The last thing that a process does.
void obmm_end_windows(void);
