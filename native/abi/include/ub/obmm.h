/* OBMM's flags and limits. softub has no /dev/obmm, so there are no ioctls here. */
#ifndef SOFTUB_UB_OBMM_H
#define SOFTUB_UB_OBMM_H

#include <linux/types.h>

#define OBMM_MAX_LOCAL_NUMA_NODES 16
#define OBMM_MAX_PRIV_LEN 512
#define OBMM_MAX_VENDOR_LEN 128
#define MAX_NUMA_DIST 255

#define OBMM_EXPORT_FLAG_ALLOW_MMAP 0x1UL
#define OBMM_EXPORT_FLAG_FAST 0x2UL

#define OBMM_IMPORT_FLAG_ALLOW_MMAP 0x1UL
#define OBMM_IMPORT_FLAG_PREIMPORT 0x2UL
#define OBMM_IMPORT_FLAG_NUMA_REMOTE 0x4UL

#define OBMM_SWITCH_FLAG_KEEP_OLD_ALIVE 0x1UL

/* All the flags that each call takes. */
#define OBMM_EXPORT_FLAG_MASK 0x3UL
#define OBMM_IMPORT_FLAG_MASK 0x7UL
#define OBMM_SWITCH_FLAG_MASK 0x1UL
#define OBMM_UNEXPORT_FLAG_MASK 0UL
#define OBMM_UNIMPORT_FLAG_MASK 0UL
#define OBMM_PREIMPORT_FLAG_MASK 0UL
#define OBMM_UNPREIMPORT_FLAG_MASK 0UL

/* Bits of the offset that is given to mmap. */
#define OBMM_MMAP_FLAG_HUGETLB_PMD (1UL << 63)
#define OBMM_MMAP_FLAG_HUGETLB_PUD (1UL << 62)
#define OBMM_MMAP_FLAG_SWITCH_OLD (1UL << 61)
#define OBMM_MMAP_FLAG_SWITCH_NEW (1UL << 60)

/* What a device's switch_state file holds. */
#define OBMM_SWITCH_STATE_IDLE 0
#define OBMM_SWITCH_STATE_SWAPPING 1
#define OBMM_SWITCH_STATE_AWAIT_READY 2
#define OBMM_SWITCH_STATE_FINISHING 3
#define OBMM_SWITCH_STATE_STRANDED 4

#endif
