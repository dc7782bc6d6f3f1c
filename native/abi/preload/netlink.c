// urma_ping asks the kernel's UBAGG_GENL family for a topology before it sends anything. These
// overrides answer for that one family, and pass everything else to libnl.

#include <errno.h>
#include <linux/genetlink.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "export.h"
#include "libnl.h"
#include "topology.h"

struct nl_sock;
struct nl_msg;

enum {
  kFamilyId = 0x7562,  // Above GENL_MAX_ID, so no real family has it.
  kGetTopology = 1,
  kQueryAddressAttribute = 4,
};

// libnl returns these negated.
enum { kNleFailure = 1, kNleInval = 7 };

static const char kCore[] = "libnl-3";
static const char kGenl[] = "libnl-genl-3";

// The socket whose last request was answered here, so that no reply will come from the kernel.
// The TLS model avoids a dependency on the dynamic loader's own library.
static _Thread_local struct nl_sock* answered __attribute__((tls_model("initial-exec")));

static bool take_answer(const struct nl_sock* sock) {
  if (sock == NULL || answered != sock) return false;
  answered = NULL;
  return true;
}

// The request carries the address of a buffer for the kernel to fill.
static struct topology_query* find_query(const struct nlmsghdr* header) {
  size_t offset = NLMSG_HDRLEN + GENL_HDRLEN;
  if (header->nlmsg_len < offset) return NULL;
  const struct genlmsghdr* request = NLMSG_DATA(header);
  if (request->cmd != kGetTopology) return NULL;

  const size_t wanted_len = sizeof(struct nlattr) + sizeof(uint64_t);
  while (offset + wanted_len <= header->nlmsg_len) {
    const struct nlattr* attribute = (const void*)((const char*)header + offset);
    if (attribute->nla_len < sizeof(struct nlattr)) return NULL;
    if (attribute->nla_type == kQueryAddressAttribute && attribute->nla_len == wanted_len) {
      struct topology_query* query = NULL;
      memcpy(&query, attribute + 1, sizeof(uint64_t));
      return query;
    }
    offset += ((size_t)attribute->nla_len + NLA_ALIGNTO - 1) / NLA_ALIGNTO * NLA_ALIGNTO;
  }
  return NULL;
}

SOFTUB_EXPORT int genl_connect(struct nl_sock* sock) {
  // A new socket may have the address of one that was freed with its answer unread.
  take_answer(sock);
  int (*next)(struct nl_sock*) = find_libnl_function(kGenl, "genl_connect");
  const int result = next ? next(sock) : -kNleFailure;

  // Some sandboxes have no generic netlink. urma_ping can do without it, but the family is not
  // known yet, so only its name tells it from a program that must see the failure.
  return result < 0 && strcmp(program_invocation_short_name, "urma_ping") == 0 ? 0 : result;
}

SOFTUB_EXPORT int genl_ctrl_resolve(struct nl_sock* sock, const char* name) {
  if (name != NULL && strcmp(name, "UBAGG_GENL") == 0) return kFamilyId;

  int (*next)(struct nl_sock*, const char*) = find_libnl_function(kGenl, "genl_ctrl_resolve");
  return next ? next(sock, name) : -kNleFailure;
}

SOFTUB_EXPORT int nl_send_auto(struct nl_sock* sock, struct nl_msg* message) {
  struct nlmsghdr* (*header_of)(struct nl_msg*) = find_libnl_function(kCore, "nlmsg_hdr");
  int (*next)(struct nl_sock*, struct nl_msg*) = find_libnl_function(kCore, "nl_send_auto");
  if (header_of == NULL || next == NULL) return -kNleFailure;

  take_answer(sock);
  const struct nlmsghdr* header = header_of(message);
  if (header->nlmsg_type != kFamilyId) return next(sock, message);

  struct topology_query* query = find_query(header);
  if (query == NULL || !answer_topology_query(query)) return -kNleInval;
  answered = sock;
  return (int)header->nlmsg_len;
}

SOFTUB_EXPORT int nl_recvmsgs_default(struct nl_sock* sock) {
  if (take_answer(sock)) return 0;

  int (*next)(struct nl_sock*) = find_libnl_function(kCore, "nl_recvmsgs_default");
  return next ? next(sock) : -kNleFailure;
}
