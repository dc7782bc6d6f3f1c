// Send queues.
#include "abi/urma/records.hpp"
#include "abi/urma/sender.hpp"

namespace softub::urma {

std::uint32_t resolve_order(urma_transport_mode_t mode, std::uint32_t order_type) {
  require(mode == URMA_TM_RM || mode == URMA_TM_RC || mode == URMA_TM_UM,
          "trans_mode is not RM, RC or UM");
  require_range("flag.order_type", order_type, 0, URMA_NO);
  if (order_type == URMA_DEF_ORDER)
    return mode == URMA_TM_RM ? URMA_OI : mode == URMA_TM_RC ? URMA_OL : URMA_NO;
  require((order_type != URMA_OT && order_type != URMA_OL) || mode == URMA_TM_RC,
          "flag.order_type OT and OL need trans_mode RC");
  require(order_type != URMA_OI || mode == URMA_TM_RM, "flag.order_type OI needs trans_mode RM");
  require(order_type != URMA_NO || mode != URMA_TM_RM, "trans_mode RM refuses flag.order_type NO");
  return order_type;
}

Jfc& check_sender(const Control& control, const Context& context, urma_jfs_cfg_t& cfg) {
  require_range("jfs_cfg.depth", cfg.depth, 1, max_queue_depth);
  require_range("jfs_cfg.max_sge", cfg.max_sge, 0, max_send_sges);
  require_range("jfs_cfg.max_rsge", cfg.max_rsge, 0, max_send_sges);
  require_range("jfs_cfg.max_inline_data", cfg.max_inline_data, 0, max_inline_size);
  require_range("jfs_cfg.priority", cfg.priority, 0, URMA_MAX_PRIORITY);
  auto& jfc = control.live_in<Jfc>(context, cfg.jfc, "jfs_cfg.jfc");
  require(jfc.queue != nullptr, "jfs_cfg.jfc is not active");
  cfg.flag.bs.order_type = resolve_order(cfg.trans_mode, cfg.flag.bs.order_type);
  return jfc;
}

// Requests to one peer always execute in posting order, which meets every order type. For OI that
// is left to the transport, where it costs no round trip.
std::shared_ptr<Jetty> make_sender(const Context& context, const urma_jfs_cfg_t& cfg,
                                   std::uint32_t id, void* user) {
  const bool datagrams = cfg.trans_mode == URMA_TM_UM;
  const Jetty::Options options{
      .id = id,
      .depth = cfg.depth,
      .mode = datagrams                           ? Mode::uno
              : cfg.flag.bs.order_type == URMA_OT ? Mode::rot
                                                  : Mode::rol,
      .transport = datagrams ? Transport::utp : Transport::rtp,
      .service_level = cfg.priority,
      .rnr_retries = std::min(cfg.rnr_retry, SendQueue::retry_for_ever),
      .one_order = true,
      .suspend_on_error = cfg.flag.bs.error_suspend != 0,
      .user = user,
      .events = context.events,
  };
  auto& jfc = *static_cast<Jfc*>(cfg.jfc);
  auto sender = std::make_shared<Jetty>(context.device(), options, jfc.queue);
  ++jfc.users;
  return sender;
}

void close_sender(Guard& guard, std::shared_ptr<Jetty>& sender, const urma_jfs_cfg_t& cfg) {
  const Context& context = context_of(*cfg.jfc);
  sender->close(guard);
  sender->fence(guard);
  drop_events_about(context, untagged(sender->identity().user));
  sender.reset();
  --static_cast<Jfc*>(cfg.jfc)->users;
}

void move_sender(Guard& guard, Jetty& sender, urma_jetty_state_t state) {
  require_range("attr->state", state, 0, URMA_JETTY_STATE_ERROR);
  require(sender.set_state(guard, static_cast<Jetty::State>(state)),
          "attr->state cannot follow the queue's present state", URMA_FAIL);
}

ByteSpan sender_option(urma_jfs_cfg_t& cfg, std::uint64_t opt) {
  switch (opt) {
    case URMA_JFS_DEPTH:
      return bytes_of(cfg.depth);
    case URMA_JFS_FLAG:
      return bytes_of(cfg.flag);
    case URMA_JFS_TRANS_MODE:
      return bytes_of(cfg.trans_mode);
    case URMA_JFS_PRIORITY:
      return bytes_of(cfg.priority);
    case URMA_JFS_MAX_SGE:
      return bytes_of(cfg.max_sge);
    case URMA_JFS_MAX_RSGE:
      return bytes_of(cfg.max_rsge);
    case URMA_JFS_MAX_INLINE_DATA:
      return bytes_of(cfg.max_inline_data);
    case URMA_JFS_RNR_RETRY:
      return bytes_of(cfg.rnr_retry);
    case URMA_JFS_ERR_TIMEOUT:
      return bytes_of(cfg.err_timeout);
    case URMA_JFS_BIND_JFC:
      return bytes_of(cfg.jfc);
    case URMA_JFS_USER_CTX:
      return bytes_of(cfg.user_ctx);
    default:
      return {};
  }
}

int flush_sender(Device& device, Jetty* sender, int cr_cnt, urma_cr_t* crs) {
  require(sender != nullptr && crs != nullptr, "the queue is not active, or cr is NULL");
  require(cr_cnt >= 1 && std::cmp_less_equal(cr_cnt, sender->options().depth),
          "cr_cnt must be from 1 to the send depth");
  const Guard guard = device.lock();
  int count = 0;
  for (Completion next; count < cr_cnt && sender->flush({&next, 1}) != 0; ++count)
    crs[count] = to_record(next);
  return count;
}

namespace {

struct JfsKind {
  using Public = urma_jfs_t;
  using Handle = Jfs;
  using Config = urma_jfs_cfg_t;
  static constexpr const char* name = "jfs";

  static Config& config(Jfs& jfs) { return jfs.jfs_cfg; }
  static bool& active(Jfs& jfs) { return jfs.urma_jfs_opt.is_actived; }
  static void write_back(const Jfs& jfs, Config& cfg) { cfg.flag = jfs.jfs_cfg.flag; }
  static ByteSpan option(Jfs& jfs, std::uint64_t opt) {
    return opt == URMA_JFS_ID ? bytes_of(jfs.jfs_id.id) : sender_option(jfs.jfs_cfg, opt);
  }

  static void activate(const Control& control, Jfs& jfs) {
    const Context& context = context_of(jfs);
    check_sender(control, context, jfs.jfs_cfg);
    require(jfs.jfs_cfg.trans_mode != URMA_TM_RC, "jfs_cfg.trans_mode RC needs a Jetty, not a JFS");
    Device& device = context.device();
    const Guard guard = device.lock();
    const std::uint32_t id = choose_id(device, jfs.jfs_id.id);
    jfs.sender = make_sender(context, jfs.jfs_cfg, id, static_cast<Public*>(&jfs));
    jfs.jfs_id = {context.eid, 0, id};
    device.injector().run_immediate();
  }

  static void deactivate(Control& control, Jfs& jfs) {
    Guard guard =
        await_acknowledgements<Public>(control, jfs, jfs.jfs_cfg.flag.bs.non_blocking != 0);
    close_sender(guard, jfs.sender, jfs.jfs_cfg);
  }
};

}  // namespace

SOFTUB_LIFECYCLE(jfs, JfsKind)

SOFTUB_EXPORT urma_status_t urma_modify_jfs(urma_jfs_t* pointer, urma_jfs_attr_t* attr) {
  return status_call(__func__, [&] {
    const Control control;
    const Jfs& jfs = Lifecycle<JfsKind>::in_state(control, pointer, true);
    require((given(attr, "attr").mask & JFS_STATE) != 0, "attr->mask lacks JFS_STATE");
    Guard guard = context_of(jfs).device().lock();
    move_sender(guard, *jfs.sender, attr->state);
  });
}

SOFTUB_EXPORT urma_status_t urma_query_jfs(urma_jfs_t* pointer, urma_jfs_cfg_t* cfg,
                                           urma_jfs_attr_t* attr) {
  return status_call(__func__, [&] {
    const Control control;
    const Jfs& jfs = Lifecycle<JfsKind>::in_state(control, pointer, true);
    const Guard guard = context_of(jfs).device().lock();
    given(cfg, "cfg") = jfs.jfs_cfg;
    given(attr, "attr") = {JFS_STATE, static_cast<urma_jfs_state_t>(jfs.sender->state())};
  });
}

SOFTUB_EXPORT int urma_flush_jfs(urma_jfs_t* pointer, int cr_cnt, urma_cr_t* crs) {
  return value_call(__func__, -EINVAL, [&] {
    const auto& jfs = as<Jfs>(pointer, "jfs");
    return flush_sender(context_of(jfs).device(), jfs.sender.get(), cr_cnt, crs);
  });
}

}  // namespace softub::urma
