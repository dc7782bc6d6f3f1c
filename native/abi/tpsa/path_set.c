// UMQ will not start unless it can load this function, though it calls it only to find routes
// between bonding EIDs. softub has no bonding devices, so there are never any.

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>

int uvs_get_path_set(const void* src_eid, const void* dst_eid, uint32_t tp_type, bool per_die,
                     void* paths) {
  (void)tp_type;
  (void)per_die;
  return src_eid && dst_eid && paths ? -EOPNOTSUPP : -EINVAL;
}
