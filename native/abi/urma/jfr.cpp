// Receive queues.
#include "abi/urma/lifecycle.hpp"

namespace softub::urma {
namespace {

struct JfrKind {
  using Public = urma_jfr_t;
  using Handle = Jfr;
  using Config = urma_jfr_cfg_t;
  static constexpr const char* name = "jfr";

  static Config& config(Jfr& jfr) { return jfr.jfr_cfg; }
  static bool& active(Jfr& jfr) { return jfr.urma_jfr_opt.is_actived; }
  static void write_back(const Jfr& jfr, Config& cfg) { cfg.flag = jfr.jfr_cfg.flag; }

  static ByteSpan option(Jfr& jfr, std::uint64_t opt) {
    Config& cfg = jfr.jfr_cfg;
    switch (opt) {
      case URMA_JFR_DEPTH:
        return bytes_of(cfg.depth);
      case URMA_JFR_FLAG:
        return bytes_of(cfg.flag);
      case URMA_JFR_TRANS_MODE:
        return bytes_of(cfg.trans_mode);
      case URMA_JFR_MAX_SGE:
        return bytes_of(cfg.max_sge);
      case URMA_JFR_MIN_RNR_TIMER:
        return bytes_of(cfg.min_rnr_timer);
      case URMA_JFR_BIND_JFC:
        return bytes_of(cfg.jfc);
      case URMA_JFR_TOKEN_VALUE:
        return bytes_of(cfg.token_value);
      case URMA_JFR_USER_CTX:
        return bytes_of(cfg.user_ctx);
      case URMA_JFR_ID:
        return bytes_of(active(jfr) ? jfr.jfr_id.id : cfg.id);
      default:
        return {};
    }
  }

  static void activate(const Control& control, Jfr& jfr) {
    constexpr std::uint8_t longest_rnr_timer = 19;
    Context& context = context_of(jfr);
    Config& cfg = jfr.jfr_cfg;
    require_range("jfr_cfg.depth", cfg.depth, 1, max_queue_depth);
    require_range("jfr_cfg.max_sge", cfg.max_sge, 0, max_receive_sges);
    require(context.jfr_count < max_queues, "ctx already has 65,536 JFRs", URMA_ENOMEM);
    const auto token = token_under(cfg.flag.bs.token_policy, &cfg.token_value);
    auto& jfc = control.live_in<Jfc>(context, cfg.jfc, "jfr_cfg.jfc");
    require(jfc.queue != nullptr, "jfr_cfg.jfc is not active");
    cfg.flag.bs.order_type = resolve_order(cfg.trans_mode, cfg.flag.bs.order_type);

    Device& device = context.device();
    const Guard guard = device.lock();
    const std::uint32_t id = choose_id(device, cfg.id);
    const auto queue = std::make_shared<ReceiveQueue>(
        ReceiveQueue::Options{cfg.depth, token, std::min(cfg.min_rnr_timer, longest_rnr_timer)});
    queue->identity = {id, static_cast<Public*>(&jfr), context.events};
    device.inboxes().add(id, {queue, jfc.queue, queue->identity.user});
    jfr.queue = queue;
    jfr.jfr_id = {context.eid, 0, id};
    ++jfc.users;
    ++context.jfr_count;
    device.injector().run_immediate();
  }

  static void deactivate(Control& control, Jfr& jfr) {
    const Guard guard = await_acknowledgements<Public>(
        control, jfr, jfr.jfr_cfg.flag.bs.non_blocking != 0,
        [&] { require(jfr.users == 0, "jfr is still used by a Jetty", URMA_FAIL); });
    Context& context = context_of(jfr);
    context.device().inboxes().remove(jfr.jfr_id.id);
    jfr.queue.reset();
    --static_cast<Jfc*>(jfr.jfr_cfg.jfc)->users;
    --context.jfr_count;
  }
};

}  // namespace

SOFTUB_LIFECYCLE(jfr, JfrKind)

SOFTUB_EXPORT urma_status_t urma_modify_jfr(urma_jfr_t* pointer, urma_jfr_attr_t* attr) {
  return status_call(__func__, [&] {
    const Control control;
    const Jfr& jfr = Lifecycle<JfrKind>::in_state(control, pointer, true);
    const std::uint32_t mask = given(attr, "attr").mask;
    require_range("attr->mask", mask, 1, JFR_RX_THRESHOLD | JFR_STATE);
    Device& device = context_of(jfr).device();
    const Guard guard = device.lock();
    if ((mask & JFR_RX_THRESHOLD) != 0) {
      require_range("attr->rx_threshold", attr->rx_threshold, 0, jfr.jfr_cfg.depth);
      jfr.queue->watch(attr->rx_threshold, jfr.queue->identity, EventType::jfr_limit);
    }
    if ((mask & JFR_STATE) != 0) {
      require_range("attr->state", attr->state, 0, URMA_JFR_STATE_ERROR);
      require(
          device.inboxes().set_state(jfr.jfr_id.id, static_cast<ReceiveQueue::State>(attr->state)),
          "attr->state cannot follow the JFR's present state", URMA_FAIL);
    }
  });
}

SOFTUB_EXPORT urma_status_t urma_query_jfr(urma_jfr_t* pointer, urma_jfr_cfg_t* cfg,
                                           urma_jfr_attr_t* attr) {
  return status_call(__func__, [&] {
    const Control control;
    const Jfr& jfr = Lifecycle<JfrKind>::in_state(control, pointer, true);
    const Guard guard = context_of(jfr).device().lock();
    given(cfg, "cfg") = jfr.jfr_cfg;
    cfg->id = jfr.jfr_id.id;
    given(attr, "attr") = {JFR_RX_THRESHOLD | JFR_STATE, jfr.queue->low_water(),
                           static_cast<urma_jfr_state_t>(jfr.queue->state)};
  });
}

}  // namespace softub::urma
