#pragma once

#include <stddef.h>

#include "descriptors.h"

// mmap, for a device.
void* obmm_map(const struct obmm_descriptor* device, void* address, size_t length, int prot,
               int flags, uint64_t offset);

// From now on, a fault for want of a right is put into words before it takes its course.
void obmm_explain_faults(void);
