#include <algorithm>

#include "protocol/base/prefetch.hpp"
#include "protocol/packet/bits.hpp"
#include "protocol/packet/lines.hpp"
#include "protocol/peer.hpp"

namespace softub {
namespace {

// Round robin by segment. A lane that ordering holds back leaves until an answer updates it.
bool issue_from(Fifo<Lane*>& lanes, Path& path, std::uint32_t msn, Operation& operation) {
  while (!lanes.empty()) {
    Lane* lane = lanes.pop_front();
    const bool issued = lane->issue(path, msn, operation);
    lane->listed = issued && lane->can_issue();
    if (lane->listed) lanes.push_back(lane);
    if (issued) return true;
  }
  return false;
}

// A store to part of a line becomes a Write_with_be of the line, and the answer to a load of part
// of one has zeros for the rest.
void widen_to_line(Packet& packet, std::vector<std::byte>& scratch) {
  TransactionHeader& header = packet.transaction;
  const bool store = header.opcode == Opcode::write;
  const bool answer = header.opcode == Opcode::read_response && header.response.succeeded();
  const Payload part = packet.payload;
  if (part.size >= line_size || !(store || answer)) return;
  // A simulated payload has a size and no bytes to widen. ns-3-UB does not count a mask either.
  if (part.view().size() != part.size) return;

  const std::uint32_t first = header.address % line_size;
  const std::uint32_t mask_size = store ? line_size / 8 : 0;
  // Not yet in `scratch`, where the part may be.
  std::array<std::byte, line_size + line_size / 8> wide{};
  copy_to(part.view(), wide.data() + mask_size + first);
  if (store) {
    BitWriter mask(wide.data());
    whole<8>(mask, ((std::uint64_t{1} << part.size) - 1) << first);
    header.opcode = Opcode::write_masked;
    header.address -= first;
    header.length = line_size;
  }
  scratch.assign(wide.begin(), wide.begin() + mask_size + line_size);
  packet.payload = Payload::of(scratch);
}

// With no bytes to send, it sends poison, which no Home stores.
Payload staged_payload(Context& context, const Request& request, TransactionHeader& header,
                       std::uint64_t offset, std::uint32_t size) {
  if (const std::byte* data = context.staging->fetch(request, offset, size)) return {data, size};
  if (request.status == Status::success) request.status = Status::local_access;
  header.poison = true;
  context.scratch.assign(size, {});
  return Payload::of(context.scratch);
}

Payload payload_of(Path& path, const Operation& operation, TransactionHeader& header,
                   std::uint32_t offset, std::uint32_t size) {
  Context& context = path.peer.context;
  if (const Request* request = operation.request) {
    const std::uint64_t at = operation.offset + offset;
    if (!request->own.empty()) return {request->own.data() + at, size};
    if (request->local.on_accelerator()) return staged_payload(context, *request, header, at, size);
    return request->local.gather(at, size, context.scratch);
  }
  if (!operation.snapshot.empty() || header.opcode != Opcode::read_response) {
    return Payload::of(operation.snapshot.view());
  }
  // Checked for every packet, so that memory is left alone from the moment it is revoked.
  const std::optional<Buffers> memory = find_memory(context, header, size);
  if (memory && !memory->on_accelerator()) return memory->gather(0, size, context.scratch);
  const std::byte* data =
      memory ? context.staging->fetch(context, operation, path.replies, offset, size) : nullptr;
  if (data != nullptr) return {data, size};
  header.response = memory ? accelerator_failed : aborted;
  return {};
}

}  // namespace

std::uint32_t Path::segment_size() const {
  return peer.transport == Transport::rtp ? peer.context.profile.segment_size : channel->terms.mtu;
}

std::uint32_t Path::packets_for(std::uint32_t size) const {
  if (peer.transport != Transport::rtp || size <= channel->terms.mtu) return 1;
  return (size + channel->terms.mtu - 1) / channel->terms.mtu;
}

bool Path::ack_answers(const TransactionHeader& request) const {
  if (fetches(request.opcode)) return false;
  if (peer.transport == Transport::rtp) return request.requester == Requester::rol_queue;
  return peer.transport == Transport::utp || request.no_taack;
}

void Path::expect() const {
  prefetch<5 * cache_line>(&peer);
  if (rota_) prefetch<sizeof(Rota)>(rota_.get());
  if (channel) channel->sender.expect();
}

bool Path::next_operation(std::uint32_t msn, Operation& operation) {
  if (peer.context.profile.segments_held > 1 && peer.transport == Transport::rtp) {
    hold_segments(1);
    if (rota_->held.empty()) return false;
    operation = rota_->held.pop_front();
    return true;
  }
  if (replies.empty()) return issue(msn, operation);
  operation = replies.pop_front();
  return true;
}

void Path::hold_segments(std::uint32_t count) {
  if (!rota_) rota_ = std::make_unique<Rota>();
  const auto make = [&](Operation& operation) {
    return issue((channel->sender.next_msn() + rota_->held.size()) & psn_mask, operation);
  };
  while (rota_->held.size() < count &&
         rota_->take(replies, lanes.size() + peer.shared_lanes.size(), make)) {
  }
}

void Path::fill_up(std::uint32_t count) {
  const std::uint32_t most = peer.context.profile.segments_held;
  if (most == 1 || peer.transport != Transport::rtp) return;
  const std::uint32_t room = most - (channel->sender.is_mid_operation() ? 1 : 0);
  hold_segments(std::min(room, (rota_ ? rota_->held.size() : 0) + count));
  if (!rota_->held.empty()) peer.context.wake(*this);
}

bool Path::issue(std::uint32_t msn, Operation& operation) {
  if (peer.state != Peer::State::open) return false;
  if (peer.transport == Transport::bypass && !peer.bypass_tags.has_room()) return false;
  return issue_from(lanes, *this, msn, operation) ||
         issue_from(peer.shared_lanes, *this, msn, operation);
}

void Path::fill(const Operation& operation, std::uint32_t index, Packet& packet) {
  TransactionHeader& header = packet.transaction;
  header = operation.header;
  const bool last = index + packet.count() == operation.packets;
  const std::uint32_t offset = index * channel->terms.mtu;
  const std::uint32_t size = last ? operation.size - offset : packet.count() * channel->terms.mtu;
  narrow(header, offset, last);
  if (size != 0) packet.payload = payload_of(*this, operation, header, offset, size);
  if (peer.transport != Transport::bypass) return;
  if (operation.request != nullptr) peer.bypass_tags.tag(header);
  widen_to_line(packet, peer.context.scratch);
}

void Path::delivered(const Operation& operation, Response response, Instant now) {
  if (operation.request == nullptr) return;
  if (response.succeeded() && !ack_answers(operation.header)) return;
  // Nothing answers UNO, so sending it is all the sign of life that there will be.
  if (peer.transport != Transport::rtp) peer.quiet_since = now;
  Lane& lane = *peer.find_lane(operation.request->queue->id);
  lane.answer(operation.header.tassn, response, now);
  peer.update(lane);
}

Response Path::accept(const Packet& packet, bool placed, Instant now) {
  if (packet.transport.fake || !is_response(packet.transaction.opcode)) {
    const Response response = peer.responder.accept(*this, packet, placed);
    if (!replies.empty()) fill_up(1);
    return response;
  }
  if (peer.transport != Transport::bypass) {
    on_response(packet, placed, now);
  } else if (Packet whole = packet; peer.bypass_tags.restore(whole.transaction)) {
    on_response(whole, placed, now);
    peer.wake_paths();
  } else {
    ++peer.context.counters.unexpected;
  }
  return {};
}

void Path::on_response(const Packet& packet, bool placed, Instant now) {
  Lane* lane = peer.find_lane(packet.transaction.requester_id);
  if (lane == nullptr || !lane->on_response(packet, placed, now)) {
    ++peer.context.counters.unexpected;
  }
  if (lane != nullptr) {
    peer.update(*lane);
  } else if (packet.transaction.grants_context && packet.ends_operation()) {
    peer.release_context(packet.transaction.tassn);  // the queue that asked has been closed
  }
}

bool Path::place_early(const Packet& packet) {
  if (!is_response(packet.transaction.opcode)) {
    return !is_barred(peer.context, peer.eid, packet) && peer.responder.place_early(packet);
  }
  Lane* lane = peer.find_lane(packet.transaction.requester_id);
  return lane != nullptr && lane->place_early(packet);
}

}  // namespace softub
