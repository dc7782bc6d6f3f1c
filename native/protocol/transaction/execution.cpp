#include "protocol/transaction/execution.hpp"

#include <array>
#include <bit>
#include <utility>

#include "protocol/packet/bits.hpp"
#include "protocol/packet/codec.hpp"
#include "protocol/packet/lines.hpp"

namespace softub {
namespace {

// Far above any segment size in use; it bounds what one request can make the Home send.
constexpr std::uint32_t max_read_segment = 16 << 20;

std::optional<std::uint32_t> token_of(const TransactionHeader& header, std::uint32_t value) {
  return header.has_token ? std::optional(value) : std::nullopt;
}

Access access_of(const Context& context, const TransactionHeader& header, std::uint64_t length,
                 Rights right) {
  return {context.eid,     header.token_id, token_of(header, header.token_value),
          header.address,  length,          right,
          header.exclusive};
}

Access notify_access_of(const Context& context, const TransactionHeader& header) {
  return {context.eid,
          header.notify_token_id,
          token_of(header, header.extra_token_value),
          header.notify_address,
          sizeof header.extra,
          header.opcode == Opcode::write_add ? may_atomic : may_write,
          header.exclusive};
}

// The memory of a masked write. TP bypass has to name a whole line, of which a ticket may cover
// only a part, so there it is from the first byte that is enabled to the last.
Span enabled_part(const Packet& packet, std::uint64_t* bits = nullptr) {
  const TransactionHeader& header = packet.transaction;
  if (packet.transport.mode != Transport::bypass || header.length != line_size ||
      packet.payload.view().size() < line_size / 8) {
    return {header.address, header.length};
  }
  std::uint64_t enabled = 0;
  BitReader reader(packet.payload.view().first(line_size / 8));
  whole<8>(reader, enabled);
  if (bits != nullptr) *bits = enabled;
  const int first = enabled != 0 ? std::countr_zero(enabled) : 0;
  return {header.address + first, static_cast<std::uint64_t>(std::bit_width(enabled >> first))};
}

Response store_at(Context& context, const Access& access, const std::byte* data, bool last) {
  Response response;
  const Refusal refusal =
      context.ummu.for_each_piece(access, [&](ByteSpan piece, std::uint64_t offset) {
        if (data == nullptr) return;
        if (on_accelerator(piece.data())) {
          const Payload payload = Payload::of({data + offset, piece.size()});
          if (!context.scatter({piece.data(), piece.size()}, 0, payload))
            response = accelerator_failed;
        } else if (!context.land()) {
          // It may be the flag that says that earlier writes have landed.
          response = accelerator_failed;
        } else if (last) {
          copy_last_byte_last(piece.data(), data + offset, piece.size());
        } else {
          std::memcpy(piece.data(), data + offset, piece.size());
        }
      });
  return refusal == Refusal::none ? response : aborted;
}

}  // namespace

bool is_barred(const Context& context, Eid source, const Packet& packet) {
  if (context.bars.by_eid.empty()) return false;
  const TransactionHeader& header = packet.transaction;
  const Opcode op = header.opcode;
  if (!(is_write(op) || is_atomic(op)) || is_question(header)) return false;
  const std::uint32_t size = is_atomic(op) || is_masked(op) ? header.length : packet.payload.size;
  return context.bars.refuse(source, packet, {header.address, size}) ||
         (has_notify(op) &&
          context.bars.refuse(source, packet, {header.notify_address, sizeof header.extra}));
}

Response write_payload(Context& context, const Packet& packet, bool last) {
  const Access access = access_of(context, packet.transaction, packet.payload.size, may_write);
  return packet.transaction.poison ? aborted : store_at(context, access, packet.payload.data, last);
}

std::optional<Buffers> find_memory(Context& context, const TransactionHeader& header,
                                   std::uint32_t length) {
  Buffers pieces;
  const Refusal refusal = context.ummu.for_each_piece(
      access_of(context, header, length, may_read), [&](ByteSpan piece, std::uint64_t) {
        pieces.append(context.profile.hollow ? nullptr : piece.data(), piece.size());
      });
  return refusal == Refusal::none ? std::optional(std::move(pieces)) : std::nullopt;
}

void Execution::begin(Eid source, std::uint32_t source_id) {
  response = {};
  result = {};
  arrival_ = {};
  arrival_.source = source;
  arrival_.source_id = source_id;
  first_ = true;
}

void Execution::run(Context& context, const Packet& packet, bool placed, bool last) {
  const Opcode op = packet.transaction.opcode;
  if (!response.succeeded()) return;
  if (first_) {
    const bool is_whole = last && is_write(op) && !is_masked(op);
    span_ = {packet.transaction.address,
             is_whole ? packet.payload.size : packet.transaction.length};
  }
  const bool may_wait =
      context.has_caches || (packet.transaction.element != 0 && !(first_ && last));
  if (packet.transaction.poison) {
    response = aborted;
  } else if (is_barred(context, arrival_.source, packet)) {
    response = {Response::error, Response::barred};
    ++context.counters.access_denied;
  } else if (may_wait && !is_admitted(context, packet, last)) {
    // The part of a reduction that has been done would be done again.
    if (!first_ && packet.transaction.element != 0)
      response = {Response::error, Response::interrupted};
  } else if (op != Opcode::write && !context.land()) {
    response = accelerator_failed;
  } else if (is_send(op)) {
    send(context, packet, last);
  } else if (is_write(op) && !is_masked(op)) {
    write(context, packet, placed, last);
  } else if (!first_ || !last || op == Opcode::management || is_response(op)) {
    response = unsupported;
  } else if (is_masked(op)) {
    write_masked(context, packet);
  } else if (op == Opcode::read) {
    read(context, packet);
  } else if (is_question(packet.transaction)) {
    response =
        context.host.answer(arrival_.source, packet.transaction, packet.payload.view(), result);
  } else if (is_atomic(op)) {
    atomic(context, packet);
  }
  first_ = false;

  if (response == aborted) ++context.counters.access_denied;
  if (response.status == Response::not_ready) ++context.counters.receiver_not_ready;
  if (last || !response.succeeded()) abandon(context);
}

void Execution::abandon(Context& context) {
  if (receive_) context.host.return_receive(*receive_);
  receive_.reset();
}

void Execution::drop_receive(Context& context) {
  abandon(context);
  response = aborted;
}

bool Execution::is_admitted(Context& context, const Packet& packet, bool last) {
  const TransactionHeader& header = packet.transaction;
  const Opcode op = header.opcode;
  if (!(is_write(op) || fetches(op)) || is_question(header)) return true;
  const bool reduces = is_write(op) && header.element != 0;
  const Use::Kind kind = op == Opcode::read         ? Use::read
                         : is_atomic(op) || reduces ? Use::update
                         : is_masked(op)            ? Use::write_some
                                                    : Use::overwrite;
  std::array<Use, 2> uses;
  std::size_t count = 0;
  // What the UMMU is about to refuse must recall nothing.
  const auto add = [&](const Use& use, Access access) {
    access.address = use.span.address;
    access.length = use.span.size;
    if (!use.span.empty() && context.ummu.translate(access).refusal == Refusal::none) {
      uses[count++] = use;
    }
  };
  const Rights right = op == Opcode::read ? may_read : is_atomic(op) ? may_atomic : may_write;
  add({is_masked(op) ? enabled_part(packet) : span_, kind, reduces},
      access_of(context, header, 0, right));
  if (has_notify(op)) {
    add({{header.notify_address, sizeof header.extra},
         op == Opcode::write_add ? Use::update : Use::overwrite},
        notify_access_of(context, header));
  }
  response = context.host.admit(arrival_.source, std::span(uses).first(count), last);
  return response.succeeded();
}

bool Execution::allowed(Context& context, const Access& access) {
  if (context.ummu.translate(access).refusal != Refusal::none) response = aborted;
  return response.succeeded();
}

// Every check comes before the first byte that depends on it is stored.
void Execution::write(Context& context, const Packet& packet, bool placed, bool last) {
  const TransactionHeader& header = packet.transaction;
  const bool has_extra = header.opcode == Opcode::write_immediate || has_notify(header.opcode);
  // An immediate that finds no receive makes its whole segment come again.
  const bool may_repeat = header.element != 0 && header.opcode == Opcode::write_immediate;
  // A reduction, like a masked write, needs the CPU to load from the memory.
  const bool reduces_on_accelerator = header.element != 0 && on_accelerator(header.address);
  if ((has_extra && !last) || may_repeat || reduces_on_accelerator) {
    response = unsupported;
    return;
  }
  if (first_ && !last && !allowed(context, access_of(context, header, header.length, may_write))) {
    return;
  }

  Access notify;
  ByteSpan counter;
  if (has_notify(header.opcode)) {
    notify = notify_access_of(context, header);
    if (header.opcode == Opcode::write_add) {
      counter = atomic_cell(context, notify);
    } else {
      allowed(context, notify);
    }
    if (!response.succeeded()) return;
  } else if (header.opcode == Opcode::write_immediate) {
    if (!take_receive(context, header, header.extra_token_value)) return;
  }

  if (header.element != 0) {
    reduce(context, packet);
  } else if (!placed) {
    response = write_payload(context, packet, last);
  }
  if (has_extra && !context.land()) response = accelerator_failed;
  if (!response.succeeded()) return;

  if (header.opcode == Opcode::write_add && !context.profile.hollow) {
    const std::array<std::uint64_t, 2> operands{header.extra};
    std::array<std::byte, sizeof header.extra> old;
    context.host.run_atomic(Opcode::fetch_add, {}, counter,
                            reinterpret_cast<const std::byte*>(operands.data()), old.data());
  } else if (header.opcode == Opcode::write_notify) {
    response = store_at(context, notify, reinterpret_cast<const std::byte*>(&header.extra), true);
  } else if (header.opcode == Opcode::write_immediate) {
    arrival_.length = header.message_length;
    deliver(context, header);
  }
}

void Execution::reduce(Context& context, const Packet& packet) {
  const Reduction reduction = Reduction::of(packet.transaction);
  const Access access = access_of(context, packet.transaction, packet.payload.size, may_write);
  Buffers memory;
  const auto collect = [&](ByteSpan piece, std::uint64_t) {
    memory.append(piece.data(), piece.size());
  };
  if (!reduction.fits(packet.payload.size)) {
    response = unsupported;
  } else if (context.ummu.for_each_piece(access, collect) != Refusal::none) {
    response = aborted;
  } else if (!context.land()) {
    response = accelerator_failed;
  } else {
    context.host.run_reduction(reduction, memory, packet.payload);
  }
}

// The mask is a big-endian integer whose bit n enables byte n.
void Execution::write_masked(Context& context, const Packet& packet) {
  const std::uint32_t mask_size = packet.payload.size / 9;
  const std::uint32_t length = packet.transaction.length;
  if (length != 8 * mask_size || packet.payload.size != 9 * mask_size ||
      !std::has_single_bit(length) || length < 64 || length > 1024 ||
      packet.transaction.element != 0 || on_accelerator(packet.transaction.address)) {
    response = unsupported;
    return;
  }
  const std::byte* mask = packet.payload.data;
  std::uint64_t enabled = 0;
  const Span part = enabled_part(packet, &enabled);
  const std::uint64_t first = part.address - packet.transaction.address;
  Access access = access_of(context, packet.transaction, part.size, may_write);
  access.address = part.address;
  // One run is a CPU's store, which must not be seen torn.
  if (std::cmp_equal(std::popcount(enabled), part.size)) {
    response = store_at(context, access, mask + mask_size + first, true);
    return;
  }
  const Refusal refusal = context.ummu.for_each_piece(access, [&](ByteSpan piece,
                                                                  std::uint64_t done) {
    const std::uint64_t offset = first + done;
    const std::size_t end = mask != nullptr ? offset + piece.size() : 0;
    for (std::size_t word = offset - offset % 8; word < end; word += 8) {
      auto bits = std::to_integer<unsigned>(mask[mask_size - 1 - word / 8]);
      if (bits == 0xFF && offset <= word && word + 8 <= end) {
        copy_last_byte_last(&piece[word - offset], &mask[mask_size + word], 8);
        continue;
      }
      for (; bits != 0; bits &= bits - 1) {
        const std::size_t n = word + std::countr_zero(bits);
        if (n < offset || n >= end) continue;
        std::atomic_ref(piece[n - offset]).store(mask[mask_size + n], std::memory_order_release);
      }
    }
  });
  if (refusal != Refusal::none) response = aborted;
}

void Execution::read(Context& context, const Packet& packet) {
  const TransactionHeader& header = packet.transaction;
  // Only RTP can answer with more than one packet.
  const bool reliable = packet.transport.mode == Transport::rtp;
  if (header.length > (reliable ? max_read_segment : max_mtu)) {
    response = unsupported;
    return;
  }
  if (!allowed(context, access_of(context, header, header.length, may_read))) return;
  if (header.length > snapshot_size) return;
  const Buffers memory = find_memory(context, header, header.length).value_or(Buffers());
  if (!memory.on_accelerator()) {
    result = Bytes(memory.gather(0, header.length, context.scratch).view());
  } else if (const std::byte* data = context.staging->fetch(memory, 0, header.length)) {
    result = Bytes(ByteView(data, header.length));
  } else {
    response = accelerator_failed;
  }
}

void Execution::atomic(Context& context, const Packet& packet) {
  const TransactionHeader& header = packet.transaction;
  const std::uint32_t width = header.length;
  if (!is_valid_atomic(header.address, width) || packet.payload.size != 2 * width ||
      header.function > static_cast<std::uint8_t>(AtomicFunction::unsigned_min)) {
    response = unsupported;
    return;
  }
  const ByteSpan memory = atomic_cell(context, access_of(context, header, width, may_atomic));
  if (!memory.empty() && packet.payload.data != nullptr) {
    Bytes old(width);
    if (!context.host.run_atomic(header.opcode, AtomicFunction{header.function}, memory,
                                 packet.payload.data, old.data())) {
      response = {Response::not_ready};
    } else if (header.opcode != Opcode::atomic_store) {
      result = std::move(old);
    }
  }
}

ByteSpan Execution::atomic_cell(Context& context, const Access& access) {
  const auto [refusal, memory] = context.ummu.translate(access);
  if (refusal != Refusal::none) {
    response = aborted;
  } else if (memory.size() != access.length || on_accelerator(memory.data()) ||
             !is_valid_atomic(reinterpret_cast<std::uintptr_t>(memory.data()), access.length)) {
    response = unsupported;
  }
  return response.succeeded() ? memory : ByteSpan{};
}

void Execution::send(Context& context, const Packet& packet, bool last) {
  const TransactionHeader& header = packet.transaction;
  if (!receive_ && !take_receive(context, header, header.token_value)) return;
  if (packet.payload.size > receive_->local.size() - arrival_.length) {
    response = unsupported;
    arrival_.status = Status::local_length;
  } else if (context.scatter(receive_->local, arrival_.length, packet.payload) && context.land()) {
    arrival_.length += packet.payload.size;
  } else {
    response = accelerator_failed;
    arrival_.status = Status::local_access;
  }
  if (last || !response.succeeded()) deliver(context, header);
}

bool Execution::take_receive(Context& context, const TransactionHeader& header,
                             std::uint32_t token) {
  abandon(context);
  Receive receive;
  response = context.host.take_receive(header, token_of(header, token), arrival_, receive);
  if (response.succeeded()) receive_ = std::move(receive);
  return response.succeeded();
}

void Execution::deliver(Context& context, const TransactionHeader& header) {
  arrival_.opcode = header.opcode;
  arrival_.solicited = header.solicited;
  arrival_.immediate = has_immediate(header.opcode) ? header.extra : 0;
  if (receive_ && !context.host.on_receive(*receive_, arrival_)) response = aborted;
  receive_.reset();
}

}  // namespace softub
