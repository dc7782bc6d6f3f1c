// Uses libnl as urma_ping does, with requests to the real kernel on the same socket around it.
// Prints each step's result and then each primary EID in the topology.

#include <arpa/inet.h>
#include <linux/genetlink.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

// Declared here so that the test needs only libnl's run-time package.
void* nl_socket_alloc(void);
void nl_socket_free(void* sock);
int genl_connect(void* sock);
int genl_ctrl_resolve(void* sock, const char* name);
void* nlmsg_alloc(void);
void nlmsg_free(void* msg);
void* genlmsg_put(void* msg, uint32_t port, uint32_t seq, int family, int header_len, int flags,
                  uint8_t command, uint8_t version);
int nla_put_u64(void* msg, int type, uint64_t value);
int nla_put_string(void* msg, int type, const char* value);
int nl_send_auto(void* sock, void* msg);
int nl_recvmsgs_default(void* sock);

static struct {
  int32_t node_index;
  uint32_t node_count;
  uint8_t node[166228];
} query;

static int exchange(void* sock, void* msg) {
  const int sent = nl_send_auto(sock, msg);
  nlmsg_free(msg);
  return sent < 0 ? sent : nl_recvmsgs_default(sock);
}

// Only the kernel can answer this, with "object not found".
static int ask_for_missing_family(void* sock) {
  void* msg = nlmsg_alloc();
  genlmsg_put(msg, 0, 0, GENL_ID_CTRL, 0, 0, CTRL_CMD_GETFAMILY, 1);
  nla_put_string(msg, CTRL_ATTR_FAMILY_NAME, "softub_none");
  return exchange(sock, msg);
}

static int ask_for_node(void* sock, int family, uint8_t command, int attribute, int32_t index) {
  query.node_index = index;
  void* msg = nlmsg_alloc();
  genlmsg_put(msg, 0, 0, family, 0, 0, command, 1);
  nla_put_string(msg, 1, "odd length");
  nla_put_u64(msg, attribute, (uintptr_t)&query);
  return exchange(sock, msg);
}

static void print_devices(void) {
  for (int i = 0; i < 256; ++i) {
    const uint8_t* device = query.node + 340 + 648 * i;
    uint32_t entity_id;
    memcpy(&entity_id, device + 24, sizeof entity_id);
    if (entity_id == 0) continue;

    char bonding[INET6_ADDRSTRLEN], primary[INET6_ADDRSTRLEN];
    printf("entity%u %s=%s\n", entity_id, inet_ntop(AF_INET6, device, bonding, sizeof bonding),
           inet_ntop(AF_INET6, device + 28, primary, sizeof primary));
  }
}

int main(void) {
  void* sock = nl_socket_alloc();
  printf("connect %d\n", genl_connect(sock));
  printf("real_family %d\n", genl_ctrl_resolve(sock, "nlctrl"));
  printf("kernel_before %d\n", ask_for_missing_family(sock));

  const int family = genl_ctrl_resolve(sock, "UBAGG_GENL");
  if (family > 0) {
    printf("bad_command %d\n", ask_for_node(sock, family, 2, 4, 0));
    printf("bad_attribute %d\n", ask_for_node(sock, family, 1, 3, 0));
    printf("bad_node %d\n", ask_for_node(sock, family, 1, 4, 1));
    printf("topology %d\n", ask_for_node(sock, family, 1, 4, 0));
    printf("nodes %u\n", query.node_count);
    print_devices();
  }

  printf("kernel_after %d\n", ask_for_missing_family(sock));
  nl_socket_free(sock);
  return fflush(stdout);
}
