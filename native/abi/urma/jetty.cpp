// Jetties and their groups.
#include "abi/urma/sender.hpp"

namespace softub::urma {
namespace {

Jfr& jfr_of(const JettyHandle& jetty) { return *static_cast<Jfr*>(jetty.jetty_cfg.shared.jfr); }

Group* check_group(const Control& control, const JettyHandle& jetty) {
  const urma_jetty_cfg_t& cfg = jetty.jetty_cfg;
  if (cfg.jetty_grp == nullptr) return nullptr;
  auto& group = control.live_in<Group>(context_of(jetty), cfg.jetty_grp, "jetty_cfg.jetty_grp");
  const urma_jfr_cfg_t& receives = jfr_of(jetty).jfr_cfg;
  require(cfg.jfs_cfg.trans_mode == URMA_TM_RM, "jetty_cfg.jetty_grp needs trans_mode RM");
  require(receives.token_value.token == group.cfg.token_value.token &&
              receives.flag.bs.token_policy == group.cfg.flag.bs.token_policy,
          "the JFR's token_value and token_policy must be those of jetty_cfg.jetty_grp");
  require(group.jetty_cnt < max_group_members, "jetty_cfg.jetty_grp already has 32 members",
          URMA_ENOPERM);
  return &group;
}

struct JettyKind {
  using Public = urma_jetty_t;
  using Handle = JettyHandle;
  using Config = urma_jetty_cfg_t;
  static constexpr const char* name = "jetty";

  static Config& config(Handle& jetty) { return jetty.jetty_cfg; }
  static bool& active(Handle& jetty) { return jetty.urma_jetty_opt.is_actived; }
  static void write_back(const Handle& jetty, Config& cfg) {
    cfg.jfs_cfg.flag = jetty.jetty_cfg.jfs_cfg.flag;
  }

  static ByteSpan option(Handle& jetty, std::uint64_t opt) {
    Config& cfg = jetty.jetty_cfg;
    switch (opt) {
      case URMA_JETTY_ID:
        return bytes_of(active(jetty) ? jetty.jetty_id.id : cfg.id);
      case URMA_JETTY_FLAG:
        return bytes_of(cfg.flag);
      case URMA_JETTY_BIND_JFR:
        return bytes_of(cfg.shared.jfr);
      case URMA_JETTY_BIND_RX_JFC:
        return bytes_of(cfg.shared.jfc);
      case URMA_JETTY_BIND_JTG:
        return bytes_of(cfg.jetty_grp);
      case URMA_JETTY_USER_CTX:
        return bytes_of(cfg.user_ctx);
      default:
        return sender_option(cfg.jfs_cfg, opt);
    }
  }

  static void activate(const Control& control, Handle& jetty) {
    const Context& context = context_of(jetty);
    Config& cfg = jetty.jetty_cfg;
    check_sender(control, context, cfg.jfs_cfg);
    require(cfg.flag.bs.share_jfr != 0, "jetty_cfg.flag.share_jfr must be 1 on a UB device");
    auto& jfr = control.live_in<Jfr>(context, cfg.shared.jfr, "jetty_cfg.shared.jfr");
    require(jfr.queue != nullptr, "jetty_cfg.shared.jfr is not active");
    require(jfr.jfr_cfg.trans_mode == cfg.jfs_cfg.trans_mode &&
                jfr.jfr_cfg.flag.bs.order_type == cfg.jfs_cfg.flag.bs.order_type,
            "jetty_cfg.shared.jfr has another trans_mode or order_type than jfs_cfg");
    if (cfg.shared.jfc == nullptr) cfg.shared.jfc = jfr.jfr_cfg.jfc;
    auto& receive_jfc = control.live_in<Jfc>(context, cfg.shared.jfc, "jetty_cfg.shared.jfc");
    require(receive_jfc.queue != nullptr, "jetty_cfg.shared.jfc is not active");
    Group* group = check_group(control, jetty);

    Device& device = context.device();
    const Guard guard = device.lock();
    const std::uint32_t id = choose_id(device, cfg.id);
    jetty.sender = make_sender(context, cfg.jfs_cfg, id, tagged(&jetty));
    device.inboxes().add(id, {jfr.queue, receive_jfc.queue, tagged(&jetty)});
    jetty.jetty_id = {context.eid, 0, id};
    ++jfr.users;
    ++receive_jfc.users;
    if (group != nullptr) {
      device.inboxes().find_group(group->jetty_grp_id.id)->members.push_back(id);
      group->members.at(group->jetty_cnt++) = &jetty;
    }
    device.injector().run_immediate();
  }

  static void deactivate(Control& control, Handle& jetty) {
    const Config& cfg = jetty.jetty_cfg;
    Guard guard = await_acknowledgements<Public>(
        control, jetty, cfg.flag.bs.non_blocking != 0,
        [&] { require(jetty.remote_jetty == nullptr, "jetty is still bound", URMA_ENOPERM); });
    Device& device = context_of(jetty).device();
    device.inboxes().remove(jetty.jetty_id.id);
    close_sender(guard, jetty.sender, cfg.jfs_cfg);
    --jfr_of(jetty).users;
    --static_cast<Jfc*>(cfg.shared.jfc)->users;
    if (auto* group = static_cast<Group*>(cfg.jetty_grp)) {
      std::ranges::fill(std::ranges::remove(group->members, &jetty), nullptr);
      --group->jetty_cnt;
    }
  }
};

JettyHandle& active_jetty(const Control& control, urma_jetty_t* pointer) {
  return Lifecycle<JettyKind>::in_state(control, pointer, true);
}

}  // namespace

SOFTUB_LIFECYCLE(jetty, JettyKind)

SOFTUB_EXPORT urma_status_t urma_modify_jetty(urma_jetty_t* pointer, urma_jetty_attr_t* attr) {
  return status_call(__func__, [&] {
    const Control control;
    const JettyHandle& jetty = active_jetty(control, pointer);
    require((given(attr, "attr").mask & JETTY_STATE) != 0, "attr->mask lacks JETTY_STATE");
    Guard guard = context_of(jetty).device().lock();
    const bool watches = (attr->mask & JETTY_RX_THRESHOLD) != 0;
    const Jfr& jfr = jfr_of(jetty);
    if (watches) require_range("attr->rx_threshold", attr->rx_threshold, 0, jfr.jfr_cfg.depth);
    move_sender(guard, *jetty.sender, attr->state);
    if (watches)
      jfr.queue->watch(attr->rx_threshold, jetty.sender->identity(), EventType::jetty_limit);
  });
}

SOFTUB_EXPORT urma_status_t urma_query_jetty(urma_jetty_t* pointer, urma_jetty_cfg_t* cfg,
                                             urma_jetty_attr_t* attr) {
  return status_call(__func__, [&] {
    const Control control;
    const JettyHandle& jetty = active_jetty(control, pointer);
    const Guard guard = context_of(jetty).device().lock();
    given(cfg, "cfg") = jetty.jetty_cfg;
    cfg->id = jetty.jetty_id.id;
    given(attr, "attr") = {JETTY_RX_THRESHOLD | JETTY_STATE, jfr_of(jetty).queue->low_water(),
                           static_cast<urma_jetty_state_t>(jetty.sender->state())};
  });
}

SOFTUB_EXPORT int urma_flush_jetty(urma_jetty_t* pointer, int cr_cnt, urma_cr_t* crs) {
  return value_call(__func__, -EINVAL, [&] {
    const auto& jetty = as<JettyHandle>(pointer, "jetty");
    return flush_sender(context_of(jetty).device(), jetty.sender.get(), cr_cnt, crs);
  });
}

SOFTUB_EXPORT urma_status_t urma_get_rjetty(urma_jetty_t* pointer, urma_rjetty_t** out,
                                            uint32_t* len) {
  return status_call(__func__, [&] {
    const Control control;
    const JettyHandle& jetty = active_jetty(control, pointer);
    const urma_jetty_cfg_t& cfg = jetty.jetty_cfg;
    given(len, "length") = sizeof(urma_rjetty_t);
    given(out, "rjetty");
    urma_rjetty_t& described = *(*out = allocate<urma_rjetty_t>());
    described.jetty_id = jetty.jetty_id;
    described.trans_mode = cfg.jfs_cfg.trans_mode;
    described.policy =
        cfg.jetty_grp != nullptr ? cfg.jetty_grp->cfg.policy : URMA_JETTY_GRP_POLICY_RR;
    described.type = URMA_JETTY;
    described.flag.bs.order_type = cfg.jfs_cfg.flag.bs.order_type;
    described.flag.bs.token_policy = jfr_of(jetty).jfr_cfg.flag.bs.token_policy;
    described.tp_type = described.trans_mode == URMA_TM_UM ? URMA_UTP : URMA_RTP;
  });
}

SOFTUB_EXPORT void urma_put_rjetty(urma_rjetty_t* rjetty) { std::free(rjetty); }

SOFTUB_EXPORT urma_jetty_grp_t* urma_create_jetty_grp(urma_context_t* ctx,
                                                      urma_jetty_grp_cfg_t* cfg) {
  return pointer_call(__func__, [&] {
    const Control control;
    auto& context = control.live<Context>(ctx, "ctx");
    auto group = new_handle<Group>(context);
    group->cfg = given(cfg, "cfg");
    require(strnlen(cfg->name, sizeof cfg->name) < sizeof cfg->name, "cfg->name has no end");
    require_range("cfg->policy", cfg->policy, 0, URMA_JETTY_GRP_POLICY_HASH_HINT);
    require(context.group_count < max_queues, "ctx already has 65,536 groups", URMA_ENOMEM);
    token_under(cfg->flag.bs.token_policy, &cfg->token_value);

    Device& device = context.device();
    const Guard guard = device.lock();
    const std::uint32_t id = choose_id(device, cfg->id);
    device.inboxes().add_group({{id, static_cast<urma_jetty_grp_t*>(group.get()), context.events},
                                cfg->policy == URMA_JETTY_GRP_POLICY_HASH_HINT});
    group->jetty_grp_id = {context.eid, 0, id};
    group->jetty_list = group->members.data();
    ++context.group_count;
    return control.publish<urma_jetty_grp_t>(std::move(group));
  });
}

SOFTUB_EXPORT urma_status_t urma_delete_jetty_grp(urma_jetty_grp_t* pointer) {
  return status_call(__func__, [&] {
    Control control;
    auto& group = control.live<Group>(pointer, "jetty_grp");
    const Guard guard = await_acknowledgements<urma_jetty_grp_t>(control, group, false, [&] {
      require(group.jetty_cnt == 0, "jetty_grp still has members", URMA_ENOPERM);
    });
    Context& context = context_of(group);
    context.device().inboxes().remove(group.jetty_grp_id.id);
    --context.group_count;
    control.destroy<urma_jetty_grp_t>(group);
  });
}

}  // namespace softub::urma
