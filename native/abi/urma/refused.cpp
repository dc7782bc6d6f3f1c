// Calls that softub's device does not have. Like a provider that lacks one, they give EINVAL.
#include "abi/urma/call.hpp"

namespace softub::urma {
namespace {

constexpr const char* no_notifiers =
    "the hardware provider has no asynchronous imports, nor has softub";
constexpr const char* no_manual_paths = "softub sets its transport paths up by itself";
constexpr const char* no_ethernet = "the device has no MAC address";

urma_status_t refused(const char* function, const char* why) {
  log(URMA_VLOG_LEVEL_ERR, function, why);
  return errno = URMA_EINVAL;
}

}  // namespace

SOFTUB_EXPORT urma_notifier_t* urma_create_notifier(urma_context_t*) {
  refused(__func__, no_notifiers);
  return nullptr;
}

SOFTUB_EXPORT urma_status_t urma_delete_notifier(urma_notifier_t*) {
  return refused(__func__, no_notifiers);
}

SOFTUB_EXPORT int urma_wait_notify(urma_notifier_t*, uint32_t, urma_notify_t*, int) {
  refused(__func__, no_notifiers);
  return -1;
}

SOFTUB_EXPORT urma_status_t urma_ack_notify(urma_context_t*, uint32_t, urma_notify_t*) {
  return refused(__func__, no_notifiers);
}

SOFTUB_EXPORT urma_target_jetty_t* urma_import_jetty_async(urma_notifier_t*, const urma_rjetty_t*,
                                                           const urma_token_t*, uint64_t, int) {
  refused(__func__, no_notifiers);
  return nullptr;
}

SOFTUB_EXPORT urma_status_t urma_unimport_jetty_async(urma_target_jetty_t*) {
  return refused(__func__, no_notifiers);
}

SOFTUB_EXPORT urma_status_t urma_bind_jetty_async(urma_notifier_t*, urma_jetty_t*,
                                                  urma_target_jetty_t*, uint64_t, int) {
  return refused(__func__, no_notifiers);
}

SOFTUB_EXPORT urma_status_t urma_unbind_jetty_async(urma_jetty_t*) {
  return refused(__func__, no_notifiers);
}

SOFTUB_EXPORT int urma_get_tpn(urma_jetty_t*) {
  refused(__func__, no_manual_paths);
  return -1;
}

SOFTUB_EXPORT int urma_modify_tp(urma_context_t*, uint32_t, urma_tp_cfg_t*, urma_tp_attr_t*,
                                 urma_tp_attr_mask_t) {
  return refused(__func__, no_manual_paths);
}

SOFTUB_EXPORT urma_status_t urma_get_smac(const urma_context_t*, uint8_t*) {
  return refused(__func__, no_ethernet);
}

SOFTUB_EXPORT urma_status_t urma_get_dmac(const urma_context_t*, const urma_net_addr_t*, uint8_t*) {
  return refused(__func__, no_ethernet);
}

}  // namespace softub::urma
