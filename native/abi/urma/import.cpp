// Importing other endpoints' queues, and binding to them. Nothing here sends a packet: channels are
// set up on first use, so the `_ex` calls have nothing to do with their TP handles.
#include "abi/urma/handles.hpp"

namespace softub::urma {
namespace {

urma_target_jetty_t* import_queue(urma_context_t* ctx, urma_rjetty_t& remote,
                                  const urma_token_t* token) {
  const Control control;
  auto queue = new_handle<RemoteQueue>(control.live<Context>(ctx, "ctx"));
  const bool unreliable = remote.trans_mode == URMA_TM_UM;
  require_range("tp_type", remote.tp_type, 0, URMA_UTP);
  require_range("type", remote.type, 0, URMA_JETTY_GROUP);
  require_range("jetty_id.id", remote.jetty_id.id, 1, id_limit - 1);
  require(remote.tp_type != URMA_UTP || unreliable, "tp_type UTP needs trans_mode UM");
  require(remote.tp_type != URMA_RTP || !unreliable, "trans_mode UM refuses tp_type RTP");
  token_under(remote.flag.bs.token_policy, token);
  remote.flag.bs.order_type = resolve_order(remote.trans_mode, remote.flag.bs.order_type);

  queue->id = remote.jetty_id;
  queue->trans_mode = remote.trans_mode;
  queue->type = remote.type;
  queue->flag = remote.flag;
  queue->policy = remote.policy;
  queue->tp_type = remote.tp_type;
  queue->token = token != nullptr ? token->token : 0;
  queue->target = std::make_shared<Target>(to_eid(remote.jetty_id.eid));
  return control.publish<urma_target_jetty_t>(std::move(queue));
}

urma_status_t unimport(const char* function, urma_target_jetty_t* pointer) {
  return status_call(function, [&] {
    const Control control;
    auto& queue = control.live<RemoteQueue>(pointer, "the target");
    require(queue.binders == 0, "a Jetty is still bound to the target", URMA_FAIL);
    control.destroy<urma_target_jetty_t>(queue);
  });
}

// A UB device needs no advice, so only the arguments are checked.
urma_status_t advise(const char* function, const urma_jfs_cfg_t* sender,
                     const urma_target_jetty_t* target) {
  return status_call(function, [&] {
    require(given(sender, "the local queue").trans_mode == URMA_TM_RM &&
                given(target, "the target").trans_mode == URMA_TM_RM,
            "trans_mode must be RM on both sides");
  });
}

const urma_jfs_cfg_t* config_of(const urma_jfs_t* jfs) {
  return jfs != nullptr ? &jfs->jfs_cfg : nullptr;
}
const urma_jfs_cfg_t* config_of(const urma_jetty_t* jetty) {
  return jetty != nullptr ? &jetty->jetty_cfg.jfs_cfg : nullptr;
}

void set_partner(const JettyHandle& jetty, std::optional<Partner> partner) {
  if (Inbox* inbox = context_of(jetty).device().inboxes().find(jetty.jetty_id.id))
    inbox->partner = partner;
}

bool has_tp_config(const char* function, const urma_active_tp_cfg_t* cfg) {
  return value_call(function, false, [&] { return given(cfg, "cfg"), true; });
}

}  // namespace

std::optional<std::uint32_t> token_under(std::uint32_t policy, const urma_token_t* token) {
  if (policy == URMA_TOKEN_NONE) return {};
  require(policy == URMA_TOKEN_PLAIN_TEXT, "token_policy must be NONE or PLAIN_TEXT");
  return given(token, "token_value").token;
}

SOFTUB_EXPORT urma_target_jetty_t* urma_import_jetty(urma_context_t* ctx, urma_rjetty_t* rjetty,
                                                     urma_token_t* token) {
  return pointer_call(__func__, [&] { return import_queue(ctx, given(rjetty, "rjetty"), token); });
}

SOFTUB_EXPORT urma_target_jetty_t* urma_import_jfr(urma_context_t* ctx, urma_rjfr_t* rjfr,
                                                   urma_token_t* token) {
  return pointer_call(__func__, [&] {
    urma_rjetty_t remote{
        given(rjfr, "rjfr").jfr_id, rjfr->trans_mode, {}, URMA_JFR, rjfr->flag, rjfr->tp_type};
    urma_target_jetty_t* target = import_queue(ctx, remote, token);
    rjfr->flag = remote.flag;
    return target;
  });
}

SOFTUB_EXPORT urma_target_jetty_t* urma_import_jetty_ex(urma_context_t* ctx, urma_rjetty_t* rjetty,
                                                        urma_token_t* token,
                                                        urma_import_jetty_ex_cfg_t* cfg) {
  return has_tp_config(__func__, cfg) ? urma_import_jetty(ctx, rjetty, token) : nullptr;
}

SOFTUB_EXPORT urma_target_jetty_t* urma_import_jfr_ex(urma_context_t* ctx, urma_rjfr_t* rjfr,
                                                      urma_token_t* token,
                                                      urma_import_jfr_ex_cfg_t* cfg) {
  return has_tp_config(__func__, cfg) ? urma_import_jfr(ctx, rjfr, token) : nullptr;
}

SOFTUB_EXPORT urma_status_t urma_unimport_jetty(urma_target_jetty_t* tjetty) {
  return unimport(__func__, tjetty);
}

SOFTUB_EXPORT urma_status_t urma_unimport_jfr(urma_target_jetty_t* tjfr) {
  return unimport(__func__, tjfr);
}

SOFTUB_EXPORT urma_status_t urma_bind_jetty(urma_jetty_t* pointer, urma_target_jetty_t* tjetty) {
  return status_call(__func__, [&] {
    const Control control;
    auto& jetty = control.live<JettyHandle>(pointer, "jetty");
    auto& target = control.live_in<RemoteQueue>(context_of(jetty), tjetty, "tjetty");
    const urma_jfs_cfg_t& cfg = jetty.jetty_cfg.jfs_cfg;
    require(jetty.sender != nullptr, "jetty is not active");
    require(cfg.trans_mode == URMA_TM_RC && target.trans_mode == URMA_TM_RC,
            "trans_mode must be RC on both sides", URMA_ENOPERM);
    require(cfg.flag.bs.order_type == target.flag.bs.order_type,
            "order_type must be the same on both sides", URMA_ENOPERM);
    if (jetty.remote_jetty == tjetty) return;
    require(jetty.remote_jetty == nullptr, "jetty is bound to another target", URMA_EEXIST);
    const Guard guard = context_of(jetty).device().lock();
    set_partner(jetty,
                Partner{target.target->eid,
                        target.type == URMA_JETTY ? std::optional(target.id.id) : std::nullopt});
    jetty.remote_jetty = tjetty;
    ++target.binders;
  });
}

SOFTUB_EXPORT urma_status_t urma_bind_jetty_ex(urma_jetty_t* jetty, urma_target_jetty_t* tjetty,
                                               urma_bind_jetty_ex_cfg_t* cfg) {
  return has_tp_config(__func__, cfg) ? urma_bind_jetty(jetty, tjetty) : URMA_EINVAL;
}

SOFTUB_EXPORT urma_status_t urma_unbind_jetty(urma_jetty_t* pointer) {
  return status_call(__func__, [&] {
    const Control control;
    auto& jetty = control.live<JettyHandle>(pointer, "jetty");
    require(jetty.remote_jetty != nullptr, "jetty is not bound");
    const Guard guard = context_of(jetty).device().lock();
    set_partner(jetty, {});
    --static_cast<RemoteQueue*>(std::exchange(jetty.remote_jetty, nullptr))->binders;
  });
}

SOFTUB_EXPORT urma_status_t urma_advise_jetty(urma_jetty_t* jetty, urma_target_jetty_t* tjetty) {
  return advise(__func__, config_of(jetty), tjetty);
}

SOFTUB_EXPORT urma_status_t urma_unadvise_jetty(urma_jetty_t* jetty, urma_target_jetty_t* tjetty) {
  return advise(__func__, config_of(jetty), tjetty);
}

SOFTUB_EXPORT urma_status_t urma_advise_jfr(urma_jfs_t* jfs, urma_target_jetty_t* tjfr) {
  return advise(__func__, config_of(jfs), tjfr);
}

SOFTUB_EXPORT urma_status_t urma_unadvise_jfr(urma_jfs_t* jfs, urma_target_jetty_t* tjfr) {
  return advise(__func__, config_of(jfs), tjfr);
}

SOFTUB_EXPORT urma_status_t urma_advise_jfr_async(urma_jfs_t* jfs, urma_target_jetty_t* tjfr,
                                                  urma_advise_async_cb_func callback, void* arg) {
  const urma_status_t status =
      advise(__func__, config_of(jfs), callback != nullptr ? tjfr : nullptr);
  if (status == URMA_SUCCESS) callback(status, arg);
  return status;
}

}  // namespace softub::urma
