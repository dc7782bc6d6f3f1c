// Turns URMA's work requests into the device's.
#include "abi/urma/request.hpp"

#include "abi/urma/segments.hpp"
#include "protocol/transaction/atomics.hpp"

namespace softub::urma {
namespace {

constexpr std::size_t max_named_segments = 1024;

std::span<const urma_sge_t> list_of(const urma_sg_t& sg, std::uint32_t most, const char* field) {
  require_range(field, sg.num_sge, 0, most);
  require(sg.num_sge == 0 || sg.sge != nullptr, "sge is NULL");
  return {sg.sge, sg.num_sge};
}

// Returns whether all of it is registered.
bool gather(const Entity& entity, std::span<const urma_sge_t> sges, Buffers& buffers) {
  bool registered = true;
  for (const urma_sge_t& sge : sges) {
    buffers.append(reinterpret_cast<std::byte*>(sge.addr), sge.len);
    registered = registered && (sge.len == 0 || is_registered(entity, sge.tseg, sge.addr, sge.len));
  }
  return registered;
}

class Translator {
 public:
  Translator(const Origin& origin, const urma_jfs_wr_t& wr, Work& work)
      : origin_(origin), wr_(wr), work_(work), header_(work.header) {}

  void run() {
    const auto& flag = wr_.flag.bs;
    require_range("flag.place_order", flag.place_order, 0, URMA_STRONG_ORDER);
    work_.tag = wr_.user_ctx;
    work_.signalled = flag.complete_enable != 0;
    work_.fence = flag.fence != 0;
    work_.after_all = flag.place_order == URMA_STRONG_ORDER && origin_.cfg.trans_mode == URMA_TM_RM;
    // UM has only sends on hardware, but programs post the rest there too.
    work_.reliable = true;
    header_ = {.order = Order::strong, .has_token = true};
    header_.ordered_completion = flag.comp_order != 0;
    header_.solicited = flag.solicited_enable != 0;

    switch (wr_.opcode) {
      case URMA_OPC_WRITE:
        return write(Opcode::write, max_send_sges);
      case URMA_OPC_WRITE_IMM:
        return write(Opcode::write_immediate, 12);
      case URMA_OPC_WRITE_NOTIFY:
        return write(Opcode::write_notify, 11);
      case URMA_OPC_READ:
        return read();
      case URMA_OPC_SEND:
        return send(Opcode::send);
      case URMA_OPC_SEND_IMM:
      case URMA_OPC_SEND_INVALIDATE:
        return send(Opcode::send_immediate);
      case URMA_OPC_CAS:
        return atomic(Opcode::compare_swap, wr_.cas.dst, wr_.cas.src, wr_.cas.swap_data,
                      wr_.cas.cmp_data);
      case URMA_OPC_FADD:
        return atomic(Opcode::fetch_add, wr_.faa.dst, wr_.faa.src, wr_.faa.operand, 0);
      case URMA_OPC_NOP:
        return;
      default:
        refuse("opcode " + std::to_string(wr_.opcode) + " is not one that the device has");
    }
  }

 private:
  void write(Opcode opcode, std::uint32_t most_sges) {
    header_.opcode = opcode;
    header_.extra = wr_.rw.notify_data;
    take_source(wr_.rw.src, most_sges);
    limit("the total length of rw.src", max_transfer_size);
    const bool notifies = opcode == Opcode::write_notify;
    auto remote = list_of(wr_.rw.dst, max_send_sges, "rw.dst.num_sge");
    if (notifies) {
      require(remote.size() >= 2, "rw.dst must end with an SGE for the notify word");
      const Named word = name(remote.back());
      header_.notify_token_id = word.token_id;
      header_.extra_token_value = word.token_value;
      header_.notify_address = remote.back().addr;
      remote = remote.first(remote.size() - 1);
    }
    aim(remote);
    if (opcode == Opcode::write_immediate)
      header_.extra_token_value = address_queue(wr_.rw.target_hint);
  }

  void read() {
    header_.opcode = Opcode::read;
    take_local(list_of(wr_.rw.dst, most_local(6), "rw.dst.num_sge"));
    limit("the total length of rw.dst", max_transfer_size);
    aim(list_of(wr_.rw.src, max_send_sges, "rw.src.num_sge"));
  }

  void send(Opcode opcode) {
    header_.opcode = opcode;
    header_.extra = wr_.send.imm_data;
    header_.token_value = address_queue(wr_.send.target_hint);
    work_.target = peer().target;
    work_.reliable = false;
    take_source(wr_.send.src, max_send_sges);
    limit("the total length of send.src", max_send_size);
    if (wr_.opcode != URMA_OPC_SEND_INVALIDATE) return;
    // The specification has no such packet, so a vendor header marks an immediate as a token.
    const auto& segment = as<Segment>(wr_.send.tseg, "send.tseg");
    header_.has_function = true;
    header_.extra = std::uint64_t{segment.token_value} << 32 | segment.seg.token_id;
  }

  void atomic(Opcode opcode, const urma_sge_t* dst, const urma_sge_t* src, std::uint64_t first,
              std::uint64_t second) {
    const std::uint32_t width = given(src, "src").len;
    require(width == 4 || width == 8 || (width == 16 && opcode == Opcode::compare_swap),
            "src->len must be 4 or 8, or 16 for CAS");
    require(width <= 8 || (first != 0 && second != 0), "swap_addr or cmp_addr is 0");
    header_.opcode = opcode;
    take_local({src, 1});
    aim({&given(dst, "dst"), 1});
    if (!is_valid_atomic(dst->addr, width))
      fail(Status::remote_unsupported, "dst->addr is not aligned to src->len");
    work_.own = Bytes(std::size_t{2} * width);
    std::memcpy(work_.own.data(), width <= 8 ? &first : reinterpret_cast<const void*>(first),
                width);
    std::memcpy(work_.own.data() + width,
                width <= 8 ? &second : reinterpret_cast<const void*>(second), width);
  }

  std::uint32_t most_local(std::uint32_t for_opcode) const {
    return std::clamp<std::uint32_t>(origin_.cfg.max_sge, 1, for_opcode);
  }

  void take_local(std::span<const urma_sge_t> sges) {
    if (!gather(*origin_.context.entity, sges, work_.local)) {
      fail(Status::local_access, "a local sge.addr and len lie in no registered segment");
    }
    work_.length = work_.local.size();
  }

  void take_source(const urma_sg_t& source, std::uint32_t most_sges) {
    const auto sges = list_of(source, most_local(most_sges), "src.num_sge");
    if (wr_.flag.bs.inline_flag == 0) {
      take_local(sges);
      return;
    }
    for (const urma_sge_t& sge : sges) work_.length += sge.len;
    require_range("the length of inline data", work_.length, 0, origin_.cfg.max_inline_data);
    work_.own = Bytes(work_.length);
    std::byte* next = work_.own.data();
    for (const urma_sge_t& sge : sges) {
      require(sge.len == 0 || sge.addr != 0, "an inline sge.addr is 0");
      next = std::copy_n(reinterpret_cast<const std::byte*>(sge.addr), sge.len, next);
    }
  }

  void limit(const char* what, std::uint64_t most) {
    if (work_.length > most)
      fail(Status::local_length, std::string(what) + " is above " + std::to_string(most));
  }

  RemoteQueue& peer() const {
    if (origin_.cfg.trans_mode == URMA_TM_RC) {
      require(origin_.bound != nullptr, "the RC Jetty is not bound");
      return *static_cast<RemoteQueue*>(origin_.bound);
    }
    auto& target = as<RemoteQueue>(wr_.tjetty, "tjetty");
    require(context_of(target).entity == origin_.context.entity,
            "tjetty was imported on another EID");
    return target;
  }

  // Returns the queue's token.
  std::uint32_t address_queue(std::uint8_t hint) {
    const RemoteQueue& queue = peer();
    header_.target_id = queue.id.id;
    header_.to_group = queue.type == URMA_JETTY_GROUP;
    header_.hint = hint;
    return queue.token;
  }

  struct Named {
    const std::shared_ptr<Target>* target;
    std::uint32_t token_id;
    std::uint32_t token_value;
  };

  Named name(const urma_sge_t& sge) const {
    RemoteQueue& queue = peer();
    if (sge.tseg != nullptr) {
      const auto& segment = *static_cast<const Segment*>(sge.tseg);
      // On hardware only the queue steers a request, so a segment from elsewhere is just its token.
      const bool usable = segment.target && segment.target->eid == queue.target->eid &&
                          context_of(segment).entity == origin_.context.entity;
      if (usable) return {&segment.target, segment.seg.token_id, segment.token_value};
      return name_by_token(queue, segment.seg.token_id, segment.token_value, sge.addr);
    }
    const urma_user_tseg_t& user = given(sge.user_tseg, "a remote sge.tseg, like its user_tseg,");
    return name_by_token(queue, user.token_id, user.token_value.token, sge.addr);
  }

  static Named name_by_token(RemoteQueue& queue, std::uint32_t id, std::uint32_t value,
                             std::uint64_t address) {
    if (queue.named_segments.size() >= max_named_segments) queue.named_segments.clear();
    std::shared_ptr<Target>& target = queue.named_segments[{id, value}];
    if (!target)
      target = std::make_shared<Target>(queue.target->eid, Target::Segment{id, value, address});
    return {&target, id, value};
  }

  // A transaction has one remote range, so several SGEs must continue one another.
  void aim(std::span<const urma_sge_t> remote) {
    if (remote.empty() && work_.length == 0) {
      work_.target = peer().target;
      return;
    }
    require(!remote.empty(), "there is no remote SGE");
    for (std::size_t i = 1; i < remote.size(); ++i) {
      require(remote[i].addr == remote[i - 1].addr + remote[i - 1].len,
              "remote SGEs must be adjacent");
    }
    const urma_sge_t& sge = remote.front();
    const bool unnamed = work_.length == 0 && sge.tseg == nullptr;
    const Named named = unnamed ? Named{&peer().target, 0, 0} : name(sge);
    work_.target = *named.target;
    header_.token_id = named.token_id;
    header_.token_value = named.token_value;
    header_.address = sge.addr;

    // The Home judges each 64 KiB alone, so it would execute those before the one that overruns.
    if (sge.tseg == nullptr) return;
    const std::uint64_t offset = sge.addr - sge.tseg->seg.ubva.va;
    if (offset < sge.tseg->seg.len && work_.length > sge.tseg->seg.len - offset) {
      fail(Status::access_denied, "a remote sge.addr and the length run past the end of its tseg");
    }
  }

  void fail(Status status, const std::string& why) {
    if (work_.status != Status::success) return;
    work_.status = status;
    log(URMA_VLOG_LEVEL_ERR, origin_.function, why);
  }

  const Origin& origin_;
  const urma_jfs_wr_t& wr_;
  Work& work_;
  TransactionHeader& header_;
};

}  // namespace

void translate(const Origin& origin, const urma_jfs_wr_t& wr, Work& work) {
  Translator(origin, wr, work).run();
}

Receive translate(const char* function, const Jfr& jfr, const urma_jfr_wr_t& wr) {
  Receive receive{.tag = wr.user_ctx};
  const auto sges = list_of(wr.src, std::max<std::uint32_t>(jfr.jfr_cfg.max_sge, 1), "src.num_sge");
  if (!gather(*context_of(jfr).entity, sges, receive.local)) {
    receive.fault = Status::local_access;
    log(URMA_VLOG_LEVEL_ERR, function, "a receive's sge.addr and len lie in no registered segment");
  }
  return receive;
}

}  // namespace softub::urma
