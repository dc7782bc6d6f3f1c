// libobmm: it checks its arguments and asks the keeper. It has no state, so a process may load it
// under both its names.

#include <errno.h>
#include <inttypes.h>
#include <libobmm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "keeper.h"

// Of the SOFTUB_ variables together, so that a request fits its packet.
enum { kMaxVariables = 32 << 10 };

static mem_id refuse_region(const char* call, int error, const char* reason) {
  softub_obmm_refuse(call, error, reason);
  return OBMM_INVALID_MEMID;
}

static int unsupported(const char* call, const char* reason) {
  return softub_obmm_complain(call, EOPNOTSUPP, reason);
}

static void put_hex(FILE* request, const void* bytes, size_t count) {
  for (size_t i = 0; i < count; ++i) (void)fprintf(request, "%02x", ((const uint8_t*)bytes)[i]);
}

static void put_bytes(FILE* request, const char* name, const void* bytes, size_t count) {
  (void)fprintf(request, ",\"%s\":\"", name);
  put_hex(request, bytes, count);
  (void)fputc('"', request);
}

// The keeper opens its device with these.
static size_t put_variables(FILE* request) {
  size_t total = 0;
  (void)fputs(",\"variables\":\"", request);
  for (char** entry = environ; entry != NULL && *entry != NULL; ++entry) {
    if (strncmp(*entry, "SOFTUB_", strlen("SOFTUB_")) != 0) continue;
    put_hex(request, *entry, strlen(*entry) + 1);
    total += strlen(*entry) + 1;
  }
  (void)fputc('"', request);
  return total;
}

// `head` has the fields that an export and an import do not share.
static mem_id create(const char* call, const char* head, const struct obmm_mem_desc* desc,
                     uint64_t bytes, struct obmm_answer* answer) {
  char* fields = NULL;
  size_t length = 0;
  FILE* request = open_memstream(&fields, &length);
  if (request == NULL) return OBMM_INVALID_MEMID;
  (void)fputs(head, request);
  put_bytes(request, "seid", desc->seid, sizeof desc->seid);
  put_bytes(request, "deid", desc->deid, sizeof desc->deid);
  put_bytes(request, "priv", desc->priv, desc->priv_len);
  const size_t variables = put_variables(request);
  int result = fclose(request);
  if (result == 0 && variables > kMaxVariables) {
    result = softub_obmm_complain(call, E2BIG, "the SOFTUB_ variables pass 32 KiB together");
  }
  if (result == 0) result = softub_obmm_ask((struct obmm_request){call, fields, bytes, 0}, answer);
  const int error = errno;
  free(fields);
  errno = error;
  return result == 0 ? softub_obmm_number(answer, "id") : OBMM_INVALID_MEMID;
}

mem_id obmm_export(const size_t length[OBMM_MAX_LOCAL_NUMA_NODES], unsigned long flags,
                   struct obmm_mem_desc* desc) {
  static const uint8_t no_eid[sizeof desc->deid];
  if (length == NULL || desc == NULL) return refuse_region(__func__, EINVAL, "a NULL argument");
  if ((flags & ~OBMM_EXPORT_FLAG_MASK) != 0) {
    return refuse_region(__func__, EINVAL, "unknown flags");
  }
  if (desc->priv_len > OBMM_MAX_PRIV_LEN) {
    return refuse_region(__func__, EINVAL, "priv_len is above 512");
  }
  if (memcmp(desc->deid, no_eid, sizeof no_eid) == 0) {
    return refuse_region(__func__, EINVAL, "deid is zero");
  }

  char head[512];
  int used = snprintf(head, sizeof head, "\"op\":\"export\",\"mappable\":%lu,\"sizes\":[",
                      flags & OBMM_EXPORT_FLAG_ALLOW_MMAP);
  uint64_t total = 0;
  for (int node = 0; node < OBMM_MAX_LOCAL_NUMA_NODES; ++node) {
    if (length[node] % kUnit != 0) {
      return refuse_region(__func__, EINVAL, "a length is not a multiple of 2 MiB");
    }
    if (__builtin_add_overflow(total, length[node], &total)) {
      return refuse_region(__func__, EOVERFLOW, "the sum of the lengths overflows");
    }
    used += snprintf(head + used, sizeof head - used, "%zu%c", length[node],
                     node + 1 < OBMM_MAX_LOCAL_NUMA_NODES ? ',' : ']');
  }
  if (total == 0) return refuse_region(__func__, EINVAL, "every length is zero");

  struct obmm_answer answer;
  const mem_id id = create(__func__, head, desc, total / 16, &answer);
  if (id == OBMM_INVALID_MEMID) return id;
  desc->addr = softub_obmm_number(&answer, "addr");
  desc->length = total;
  desc->tokenid = (uint32_t)softub_obmm_number(&answer, "token");
  desc->scna = desc->dcna = 0;
  softub_obmm_bytes(&answer, "deid", desc->deid, sizeof desc->deid);
  return id;
}

mem_id obmm_import(const struct obmm_mem_desc* desc, unsigned long flags, int base_dist,
                   int* numa) {
  if (desc == NULL) return refuse_region(__func__, EINVAL, "desc is NULL");
  const bool borrows = (flags & ~OBMM_IMPORT_FLAG_PREIMPORT) == OBMM_IMPORT_FLAG_NUMA_REMOTE;
  if (flags != OBMM_IMPORT_FLAG_ALLOW_MMAP && !borrows) {
    return refuse_region(__func__, EINVAL, "give ALLOW_MMAP alone, or NUMA_REMOTE");
  }
  if (flags == OBMM_IMPORT_FLAG_NUMA_REMOTE && base_dist != 0 &&
      (base_dist <= 10 || base_dist > MAX_NUMA_DIST)) {
    return refuse_region(__func__, EINVAL, "base_dist must be 0, or from 11 to 255");
  }
  if (desc->addr == 0 || desc->length == 0 || (desc->addr | desc->length) % kUnit != 0 ||
      desc->addr + desc->length < desc->addr) {
    return refuse_region(__func__, EINVAL, "addr and length must be multiples of 2 MiB, above 0");
  }
  if (desc->priv_len > OBMM_MAX_PRIV_LEN) {
    return refuse_region(__func__, EINVAL, "priv_len is above 512");
  }
  if (borrows) {
    unsupported(__func__, "NUMA_REMOTE needs memory hot-plug; import with ALLOW_MMAP and map it");
    return OBMM_INVALID_MEMID;
  }

  char head[192];
  (void)snprintf(head, sizeof head,
                 "\"op\":\"import\",\"mappable\":1,\"address\":%" PRIu64 ",\"size\":%" PRIu64
                 ",\"scna\":%" PRIu32 ",\"dcna\":%" PRIu32,
                 desc->addr, desc->length, desc->scna, desc->dcna);
  struct obmm_answer answer;
  const mem_id id = create(__func__, head, desc, 0, &answer);
  if (id != OBMM_INVALID_MEMID && numa != NULL) *numa = -1;
  return id;
}

static int remove_region(const char* call, const char* kind, mem_id id, unsigned long flags) {
  if (id == OBMM_INVALID_MEMID) return softub_obmm_refuse(call, EINVAL, "the id is 0");
  if (flags != 0) return softub_obmm_refuse(call, EINVAL, "flags must be 0");
  char fields[96];
  (void)snprintf(fields, sizeof fields, "\"op\":\"remove\",\"kind\":\"%s\",\"id\":%" PRIu64, kind,
                 id);
  struct obmm_answer answer;
  return softub_obmm_ask((struct obmm_request){call, fields, 0, ENOENT}, &answer);
}

int obmm_unexport(mem_id id, unsigned long flags) {
  return remove_region(__func__, "export", id, flags);
}

int obmm_unimport(mem_id id, unsigned long flags) {
  return remove_region(__func__, "import", id, flags);
}

int obmm_set_ownership(int fd, void* start, void* end, int prot) {
  return softub_obmm_set_ownership(fd, (uintptr_t)start, (uintptr_t)end, prot);
}

int obmm_query_memid_by_pa(unsigned long pa, mem_id* id, unsigned long* offset) {
  char fields[64];
  (void)snprintf(fields, sizeof fields, "\"op\":\"find\",\"address\":%lu", pa);
  struct obmm_answer answer;
  if (softub_obmm_ask((struct obmm_request){__func__, fields, 0, ENOENT}, &answer) != 0) return -1;
  if (id != NULL) *id = softub_obmm_number(&answer, "id");
  if (offset != NULL) *offset = softub_obmm_number(&answer, "offset");
  return 0;
}

int obmm_query_pa_by_memid(mem_id id, unsigned long offset, unsigned long* pa) {
  char fields[96];
  (void)snprintf(fields, sizeof fields, "\"op\":\"address\",\"id\":%" PRIu64 ",\"offset\":%lu", id,
                 offset);
  struct obmm_answer answer;
  if (softub_obmm_ask((struct obmm_request){__func__, fields, 0, ENOENT}, &answer) != 0) return -1;
  if (pa != NULL) *pa = softub_obmm_number(&answer, "addr");
  return 0;
}

static const char kNoHotPlug[] = "it needs memory hot-plug; import with ALLOW_MMAP and map it";
static const char kNoSwitching[] = "softub cannot switch a region's memory; import another";

mem_id obmm_export_useraddr(int pid, void* va, size_t length, unsigned long flags,
                            struct obmm_mem_desc* desc) {
  if (desc == NULL || pid < 0 || flags != 0 || length == 0 ||
      ((uintptr_t)va | length) % kUnit != 0) {
    return refuse_region(__func__, EINVAL, "give a range aligned to 2 MiB, desc, and no flags");
  }
  unsupported(__func__, "only the kernel can pin a process's pages past its exit; use obmm_export");
  return OBMM_INVALID_MEMID;
}

int obmm_preimport(struct obmm_preimport_info* info, unsigned long flags) {
  if (info == NULL || flags != 0) return softub_obmm_refuse(__func__, EINVAL, "NULL, or flags");
  return unsupported(__func__, kNoHotPlug);
}

int obmm_unpreimport(const struct obmm_preimport_info* info, unsigned long flags) {
  if (info == NULL || flags != 0) return softub_obmm_refuse(__func__, EINVAL, "NULL, or flags");
  return unsupported(__func__, kNoHotPlug);
}

int obmm_switch_begin_import(mem_id id, unsigned long flags,
                             const struct obmm_switch_import_target* target, const void* priv,
                             uint16_t priv_len) {
  (void)id, (void)flags, (void)target, (void)priv, (void)priv_len;
  return unsupported(__func__, kNoSwitching);
}

int obmm_switch_begin_export(mem_id id, unsigned long flags,
                             const struct obmm_switch_export_target* target,
                             struct obmm_mem_desc* desc, const void* priv, uint16_t priv_len) {
  (void)id, (void)flags, (void)target, (void)desc, (void)priv, (void)priv_len;
  return unsupported(__func__, kNoSwitching);
}

int obmm_switch_end(mem_id id, int success) {
  (void)id, (void)success;
  return unsupported(__func__, kNoSwitching);
}
