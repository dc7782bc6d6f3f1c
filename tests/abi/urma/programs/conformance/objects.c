// Making and releasing things, and what is refused on the way.
#include <sys/wait.h>

#include "cases.h"

CASE(init_is_not_counted) {
  int count;
  NOT_MADE(urma_get_device_list(&count), ENODEV, "urma_init");
  OK(urma_init(NULL));
  EQUAL(urma_init(NULL), URMA_EEXIST);
  open_pair();
  OK(urma_uninit());
  OK(urma_uninit());
  check_write_works();
  OK(urma_init(NULL));
}

CASE(several_devices_and_eids) {
  a = open_side("udma0", mode);
  int count;
  uint32_t eid_count;
  urma_device_t** devices = urma_get_device_list(&count);
  EQUAL(count, 2);
  urma_device_t* second = devices[1];
  urma_free_device_list(devices);
  urma_eid_info_t* eids = urma_get_eid_list(second, &eid_count);
  EQUAL(eid_count, 3);
  for (uint32_t i = 0; i < eid_count; ++i) {
    b = side_on(open_context("udma1", i), mode);
    CHECK(memcmp(&b.ctx->eid, &eids[i].eid, sizeof(urma_eid_t)) == 0);
    CHECK(memcmp(&b.ctx->eid, &eids[(i + 1) % 3].eid, sizeof(urma_eid_t)) != 0);
    CHECK(urma_get_device_by_eid(b.ctx->eid, URMA_TRANSPORT_UB) == second);
    meet(&a, card_of(&b));
    check_write_works();
  }
  urma_free_eid_list(eids);
  NOT_MADE(urma_create_context(second, 3), EINVAL, "eid_index");
  NOT_MADE(urma_get_device_by_name("udma2"), ENODEV, "SOFTUB_DEVICES");
}

CASE(two_contexts_share_an_eid_and_a_jetty_binds_to_itself) {
  a = open_side("udma0", URMA_TM_RC);
  b = open_side("udma0", URMA_TM_RC);
  CHECK(a.jetty->jetty_id.id != b.jetty->jetty_id.id);
  meet(&a, card_of(&b));
  check_write_works();
  meet(&b, card_of(&b));
  OK(run(&b, request(&b, URMA_OPC_WRITE, 0, 5000, 100, 1)));
  CHECK(memcmp(b.memory, b.memory + 5000, 100) == 0);
}

CASE(a_forked_child_starts_afresh_and_leaves_the_parent_working) {
  open_pair();
  check_write_works();
  const Card home = card_of(&b);
  const pid_t child = fork();
  if (child == 0) {
    urma_jfs_wr_t* bad;
    REFUSED(urma_post_jetty_send_wr(a.jetty, request(&a, URMA_OPC_WRITE, 0, 0, 8, 1), &bad),
            URMA_EINVAL, "fork");
    REFUSED(urma_delete_jetty(a.jetty), URMA_EINVAL, "fork");
    a = open_side("udma0", mode);
    meet(&a, home);
    strcpy((char*)a.memory, "from the child");
    OK(run(&a, request(&a, URMA_OPC_WRITE, 0, 0, 15, 1)));
    exit(0);
  }
  int status;
  EQUAL(waitpid(child, &status, 0), child);
  EQUAL(status, 0);
  CHECK(strcmp((char*)b.memory, "from the child") == 0);
  check_write_works();
}

#define BAD_JETTY(field, value, words)                       \
  do {                                                       \
    urma_jetty_cfg_t cfg = jetty_config(&a);                 \
    cfg.field = value;                                       \
    NOT_MADE(urma_create_jetty(a.ctx, &cfg), EINVAL, words); \
  } while (0)

CASE(the_log_names_the_field_of_a_bad_configuration) {
  open_pair();
  urma_device_attr_t device;
  OK(urma_query_device(a.ctx->dev, &device));
  const urma_device_cap_t cap = device.dev_cap;
  BAD_JETTY(jfs_cfg.depth, 0, "jfs_cfg.depth");
  BAD_JETTY(jfs_cfg.depth, cap.max_jfs_depth + 1, "jfs_cfg.depth");
  BAD_JETTY(jfs_cfg.max_sge, cap.max_jfs_sge + 1, "max_sge");
  BAD_JETTY(jfs_cfg.max_rsge, cap.max_jfs_rsge + 1, "max_rsge");
  BAD_JETTY(jfs_cfg.max_inline_data, cap.max_jfs_inline_len + 1, "max_inline_data");
  BAD_JETTY(jfs_cfg.priority, 16, "priority");
  BAD_JETTY(jfs_cfg.jfc, NULL, "jfs_cfg.jfc");
  BAD_JETTY(jfs_cfg.jfc, b.sent, "another context");
  BAD_JETTY(jfs_cfg.trans_mode, URMA_TM_RC, "trans_mode");
  BAD_JETTY(jfs_cfg.flag.bs.order_type, URMA_OT, "order_type");
  BAD_JETTY(jfs_cfg.flag.bs.order_type, URMA_NO, "order_type");
  BAD_JETTY(flag.bs.share_jfr, 0, "share_jfr");

  NOT_MADE(urma_create_jfc(a.ctx, &(urma_jfc_cfg_t){.depth = cap.max_jfc_depth + 1}), EINVAL,
           "jfc_cfg.depth");
  urma_jfr_cfg_t jfr = jfr_config(&a);
  jfr.max_sge = cap.max_jfr_sge + 1;
  NOT_MADE(urma_create_jfr(a.ctx, &jfr), EINVAL, "jfr_cfg.max_sge");
  urma_jfs_cfg_t jfs = jetty_config(&a).jfs_cfg;
  jfs.trans_mode = URMA_TM_RC;
  NOT_MADE(urma_create_jfs(a.ctx, &jfs), EINVAL, "trans_mode");

  const uint32_t rights[] = {URMA_ACCESS_WRITE, URMA_ACCESS_READ | URMA_ACCESS_ATOMIC,
                             URMA_ACCESS_LOCAL_ONLY | URMA_ACCESS_READ};
  for (size_t i = 0; i < COUNT(rights); ++i) {
    urma_seg_cfg_t seg = seg_config(a.memory, 8, rights[i]);
    NOT_MADE(urma_register_seg(a.ctx, &seg), EINVAL, "flag.access");
  }
  urma_seg_cfg_t seg = seg_config(NULL, 8, ALL_ACCESS);
  NOT_MADE(urma_register_seg(a.ctx, &seg), EINVAL, "va");
  seg = seg_config(a.memory, 8, ALL_ACCESS);
  seg.flag.bs.token_policy = URMA_TOKEN_SIGNED;
  NOT_MADE(urma_register_seg(a.ctx, &seg), EINVAL, "token_policy");
  NOT_MADE(urma_import_seg(a.ctx, &b.seg->seg, NULL, 0, (urma_import_seg_flag_t){0}), EINVAL,
           "token_value");
  urma_rjetty_t remote = card_of(&b).jetty;
  remote.tp_type = URMA_UTP;
  NOT_MADE(urma_import_jetty(a.ctx, &remote, &(urma_token_t){TOKEN}), EINVAL, "tp_type");
}

CASE_IN_EACH_MODE(the_order_type_is_written_back) {
  const uint32_t order = mode == URMA_TM_RM ? URMA_OI : mode == URMA_TM_RC ? URMA_OL : URMA_NO;
  a = open_side("udma0", mode);
  urma_jetty_cfg_t jetty = jetty_config(&a);
  urma_jfr_cfg_t jfr = jfr_config(&a);
  urma_rjetty_t remote = {a.jetty->jetty_id, mode, .tp_type = URMA_CTP};
  CHECK(urma_create_jetty(a.ctx, &jetty) && urma_create_jfr(a.ctx, &jfr));
  CHECK(urma_import_jetty(a.ctx, &remote, NULL));
  EQUAL(jetty.jfs_cfg.flag.bs.order_type, order);
  EQUAL(jfr.flag.bs.order_type, order);
  EQUAL(remote.flag.bs.order_type, order);
}

CASE(a_chosen_id_must_be_free) {
  a = open_side("udma0", mode);
  urma_jetty_cfg_t jetty = jetty_config(&a);
  jetty.id = 100;
  EQUAL(new_jetty(&a, jetty)->jetty_id.id, 100);
  NOT_MADE(urma_create_jetty(a.ctx, &jetty), EEXIST, "id");
  jetty.id = 5;
  NOT_MADE(urma_create_jetty(a.ctx, &jetty), EINVAL, "id");

  // Sharing an id, the JFR would stop receiving when the JFS went to ERROR.
  urma_jfr_cfg_t jfr = jfr_config(&a);
  jfr.id = urma_create_jfs(a.ctx, &jetty.jfs_cfg)->jfs_id.id;
  NOT_MADE(urma_create_jfr(a.ctx, &jfr), EEXIST, "id");
}

CASE(binding) {
  mode = URMA_TM_RC;
  open_pair();
  CHECK(a.jetty->remote_jetty == a.peer);
  OK(urma_bind_jetty(a.jetty, a.peer));
  urma_target_jetty_t* self = import_queue(&a, a.jetty->jetty_id, URMA_JETTY, TOKEN);
  EQUAL(urma_bind_jetty(a.jetty, self), URMA_EEXIST);
  EQUAL(urma_advise_jetty(a.jetty, self), URMA_EINVAL);

  receive(&b, 0, 8, 1);
  urma_jfs_wr_t *wr = request(&a, URMA_OPC_SEND, 0, 0, 8, 1), *bad;
  wr->tjetty = self;
  OK(run(&a, wr));
  RECORD(b.received, 1, URMA_CR_SUCCESS);

  Side third = side_on(a.ctx, URMA_TM_RC);
  meet(&third, card_of(&b));
  receive(&b, 0, 8, 2);
  EQUAL(run(&third, request(&third, URMA_OPC_SEND, 0, 0, 8, 1)), URMA_CR_REM_ACCESS_ABORT_ERR);
  OK(urma_unbind_jetty(b.jetty));
  OK(run(&third, request(&third, URMA_OPC_SEND, 0, 0, 8, 1)));
  RECORD(b.received, 2, URMA_CR_SUCCESS);

  OK(urma_unbind_jetty(a.jetty));
  EQUAL(urma_unbind_jetty(a.jetty), URMA_EINVAL);
  REFUSED(urma_post_jetty_send_wr(a.jetty, wr, &bad), URMA_EINVAL, "not bound");
  EQUAL(urma_bind_jetty(side_on(a.ctx, URMA_TM_RM).jetty, a.peer), URMA_ENOPERM);
  EQUAL(urma_bind_jetty(a.jetty, NULL), URMA_EINVAL);
}

CASE(teardown_in_the_wrong_order_is_refused_and_harmless) {
  mode = URMA_TM_RC;
  open_pair();
  REFUSED(urma_delete_context(a.ctx), URMA_EAGAIN, "ctx");
  REFUSED(urma_delete_jfce(a.jfce), URMA_FAIL, "jfce");
  REFUSED(urma_delete_jfc(a.sent), URMA_FAIL, "jfc");
  REFUSED(urma_delete_jfr(a.jfr), URMA_FAIL, "jfr");
  REFUSED(urma_delete_jetty(a.jetty), URMA_ENOPERM, "bound");
  REFUSED(urma_unimport_jetty(a.peer), URMA_FAIL, "bound");
  check_write_works();

  urma_jfc_t *batch[] = {new_jfc(&a, 1), a.sent, new_jfc(&a, 1)}, *bad = NULL;
  EQUAL(urma_delete_jfc_batch(batch, 3, &bad), URMA_FAIL);
  CHECK(bad == a.sent);
  REFUSED(urma_delete_jfc(batch[0]), URMA_EINVAL, "already released");
  OK(urma_delete_jfc(batch[2]));
  close_side(&a);
}

// Makes a queue in two steps with another depth, and checks what each state refuses.
#define ACTIVATE(kind, handle, cfg, option)                               \
  do {                                                                    \
    uint32_t depth = 3;                                                   \
    OK(urma_alloc_##kind(a.ctx, cfg, &handle));                           \
    EQUAL(urma_delete_##kind(handle), URMA_EINVAL);                       \
    EQUAL(urma_set_##kind##_opt(handle, option, &depth, 2), URMA_EINVAL); \
    OK(urma_set_##kind##_opt(handle, option, &depth, sizeof depth));      \
    OK(urma_active_##kind(handle));                                       \
    EQUAL(urma_set_##kind##_opt(handle, option, &depth, 4), URMA_EINVAL); \
    EQUAL(urma_free_##kind(handle), URMA_EINVAL);                         \
    depth = 0;                                                            \
    OK(urma_get_##kind##_opt(handle, option, &depth, sizeof depth));      \
    EQUAL(depth, 3);                                                      \
  } while (0)

CASE(the_two_step_calls) {
  open_pair();
  Side first = a;
  urma_jfs_t* jfs;
  ACTIVATE(jfc, a.sent, &(urma_jfc_cfg_t){0}, URMA_JFC_DEPTH);
  urma_jfr_cfg_t jfr = jfr_config(&a);
  ACTIVATE(jfr, a.jfr, &jfr, URMA_JFR_DEPTH);
  urma_jetty_cfg_t jetty = jetty_config(&a);
  ACTIVATE(jfs, jfs, &jetty.jfs_cfg, URMA_JFS_DEPTH);
  ACTIVATE(jetty, a.jetty, &jetty, URMA_JFS_DEPTH);
  check_write_works();

  urma_jfs_wr_t *wr = request(&a, URMA_OPC_NOP, 0, 0, 0, 1), *bad;
  for (int i = 0; i < 3; ++i) post(&a, wr);
  EQUAL(urma_post_jetty_send_wr(a.jetty, wr, &bad), URMA_ENOMEM);
  OK(urma_deactive_jetty(a.jetty));
  EQUAL(urma_post_jetty_send_wr(a.jetty, wr, &bad), URMA_EINVAL);
  OK(urma_active_jetty(a.jetty));
  check_write_works();

  OK(urma_deactive_jetty(a.jetty) || urma_free_jetty(a.jetty));
  OK(urma_deactive_jfs(jfs) || urma_free_jfs(jfs));
  OK(urma_deactive_jfr(a.jfr) || urma_free_jfr(a.jfr));
  OK(urma_deactive_jfc(a.sent) || urma_free_jfc(a.sent));
  close_side(&first);
}

CASE(one_token_id_serves_several_segments) {
  open_pair();
  const size_t page = sysconf(_SC_PAGESIZE);
  urma_seg_cfg_t cfg = seg_config(b.memory + 1, page, ALL_ACCESS);
  cfg.token_id = urma_alloc_token_id_ex(b.ctx, (urma_token_id_flag_t){.bs.multi_seg = 1});
  NOT_MADE(urma_register_seg(b.ctx, &cfg), EINVAL, "token_id_valid");
  cfg.flag.bs.token_id_valid = 1;
  NOT_MADE(urma_register_seg(b.ctx, &cfg), EINVAL, "whole pages");

  urma_target_seg_t *segs[2], *imports[2];
  for (int i = 0; i < 2; ++i) {
    cfg.va = (uintptr_t)b.memory + 2 * page * i;
    segs[i] = new_seg(&b, cfg);
    EQUAL(segs[i]->seg.token_id, cfg.token_id->token_id);
    imports[i] = import_seg(&a, segs[i]->seg, TOKEN);
  }
  for (int i = 0; i < 2; ++i) {
    REFUSED(urma_free_token_id(cfg.token_id), URMA_EINVAL, "token_id");
    a.remote = imports[i];
    OK(run(&a, request(&a, URMA_OPC_WRITE, 0, 0, page, 1)));
    CHECK(memcmp(a.memory, b.memory + 2 * page * i, page) == 0);
    EQUAL(run(&a, request(&a, URMA_OPC_WRITE, 0, page, 1, 2)), URMA_CR_REM_ACCESS_ABORT_ERR);
    OK(urma_unregister_seg(segs[i]));
    EQUAL(run(&a, request(&a, URMA_OPC_WRITE, 0, 0, 1, 3)), URMA_CR_REM_ACCESS_ABORT_ERR);
  }
  OK(urma_free_token_id(cfg.token_id));
}

CASE(jetties_share_a_jfr_and_keep_their_own_jfc) {
  open_pair();
  urma_jetty_cfg_t cfg = jetty_config(&b);
  cfg.shared.jfc = new_jfc(&b, 4);
  urma_jetty_t* jetties[] = {new_jetty(&b, cfg), b.jetty};
  for (int i = 0; i < 2; ++i) receive(&b, 8 * i, 8, i);
  for (int i = 0; i < 2; ++i) {
    a.peer = import_queue(&a, jetties[i]->jetty_id, URMA_JETTY, TOKEN);
    OK(run(&a, request(&a, URMA_OPC_SEND, 8 * i, 0, 8, i)));
    const urma_cr_t record = RECORD(i == 0 ? cfg.shared.jfc : b.received, i, URMA_CR_SUCCESS);
    EQUAL(record.local_id, jetties[i]->jetty_id.id);
    EQUAL(record.user_data, jetties[i]);
  }
  CHECK(memcmp(a.memory, b.memory, 16) == 0);
}

CASE(groups_choose_a_member_in_turn_or_by_hint) {
  open_pair();
  for (urma_jetty_grp_policy_t policy = 0; policy < 2; ++policy) {
    urma_jetty_grp_cfg_t group = {"group", {{URMA_TOKEN_PLAIN_TEXT}}, {TOKEN}, .policy = policy};
    urma_jetty_cfg_t cfg = jetty_config(&b);
    CHECK(cfg.jetty_grp = urma_create_jetty_grp(b.ctx, &group));
    urma_jetty_t *members[URMA_MAX_JETTY_IN_JETTY_GRP], *bad;
    for (size_t i = 0; i < COUNT(members); ++i) members[i] = new_jetty(&b, cfg);
    NOT_MADE(urma_create_jetty(b.ctx, &cfg), EPERM, "jetty_grp");
    REFUSED(urma_delete_jetty_grp(cfg.jetty_grp), URMA_ENOPERM, "members");
    OK(urma_delete_jetty_batch(members + 3, COUNT(members) - 3, &bad));
    EQUAL(cfg.jetty_grp->jetty_cnt, 3);

    a.peer = import_queue(&a, cfg.jetty_grp->jetty_grp_id, URMA_JETTY_GROUP, TOKEN);
    for (int i = 0; i < 6; ++i) {
      receive(&b, 0, 8, i);
      urma_jfs_wr_t* wr = request(&a, URMA_OPC_SEND, 0, 0, 8, i);
      wr->send.target_hint = 2 * i;
      OK(run(&a, wr));
      const int chosen = (policy == URMA_JETTY_GRP_POLICY_RR ? i : 2 * i) % 3;
      EQUAL(RECORD(b.received, i, URMA_CR_SUCCESS).local_id, members[chosen]->jetty_id.id);
    }
    OK(urma_delete_jetty_batch(members, 3, &bad));
    EQUAL(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 9)), URMA_CR_REM_ACCESS_ABORT_ERR);
    OK(urma_delete_jetty_grp(cfg.jetty_grp));
  }
}

CASE(a_context_has_only_so_many_handles) {
  urma_context_t* ctx = open_context("udma0", 0);
  urma_jfc_cfg_t cfg = {.depth = 1};
  urma_jfc_t* last;
  for (int i = 0; i < 1 << 20; ++i) OK(urma_alloc_jfc(ctx, &cfg, &last));
  NOT_MADE(urma_alloc_token_id(ctx), ENOMEM, "1,048,576");
  OK(urma_free_jfc(last));
  CHECK(urma_alloc_token_id(ctx));
}

CASE(the_list_of_devices_has_limits) {
  static char padded[4098] = "udma0";
  memset(padded + 5, ',', sizeof padded - 6);
  setenv("SOFTUB_DEVICES", padded, 1);
  REFUSED(urma_init(NULL), URMA_EINVAL, "4096 characters");
  setenv("SOFTUB_DEVICES", "udma0:257", 1);
  REFUSED(urma_init(NULL), URMA_EINVAL, "at most 256 EIDs");
  setenv("SOFTUB_DEVICES", "udma0:256", 1);
  OK(urma_init(NULL));
}
