#include "device/fabric/ring_entity.hpp"

#include "os/unix_socket.hpp"
#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

// A stopped process would otherwise hold up everyone who shares a link with its senders.
constexpr Duration max_stall = 500ms;
constexpr std::uint32_t max_outbox = 1 << 18;
constexpr int messages_per_turn = 256;

}  // namespace

RingEntity::RingEntity(Network& network, Node& node, Fd socket, const FabricTerms& terms)
    : network_(network), node_(node), socket_(std::move(socket)), terms_(terms) {
  const Welcome welcome{.terms = terms};
  send_bytes(socket_, bytes_in(welcome), shared_.file.get());
  shared_.file = {};
  network.attach(node, entity_of(terms.cna), *this);
}

RingEntity::~RingEntity() {
  while (!held_.empty()) node_.release(*held_.pop());
  network_.detach(node_, entity_of(terms_.cna));
}

bool RingEntity::serve_socket() {
  for (int i = 0; i < messages_per_turn; ++i) {
    AttachmentMessage message;
    Fd unwanted;
    const auto size = receive_bytes(socket_, bytes_in(message), unwanted);
    if (size == 0) break;
    if (size != sizeof message) {
      receive();
      return false;
    }
    if (message.kind == AttachmentMessage::question) {
      const Address cna = network_.directory.find(message.eid);
      tell({judge(cna), message.eid, 0, cna});
    }
  }
  return true;
}

// What the peer's node would do with a request. Only its own part has its access list and counters.
AttachmentMessage::Kind RingEntity::judge(Address peer) {
  if (peer == 0) return AttachmentMessage::location;
  Node* host = nullptr;
  for (std::uint32_t index = 0; index < network_.node_count(); ++index) {
    if (network_.node(index).cna == node_cna(peer)) host = &network_.node(index);
  }
  if (network_.directory.sender(peer).upi != terms_.upi) {
    if (host != nullptr) ++host->counters.wrong_partition;
    return AttachmentMessage::wrong_partition;
  }
  if (host == nullptr) return AttachmentMessage::location;
  const auto& allowed = host->registration(entity_of(peer)).allowed;
  if (!allowed || allowed->contains(terms_.eid)) return AttachmentMessage::location;
  ++host->counters.not_allowed;
  return AttachmentMessage::not_allowed;
}

void RingEntity::tell(const AttachmentMessage& message) {
  // A device that has missed news cannot go on. It finds that the fabric has gone.
  if (outbox_.size() < max_outbox) {
    outbox_.push_back(message);
  } else {
    shutdown(socket_.get(), SHUT_RDWR);
  }
}

void RingEntity::on_move(Eid eid, Address from, Address to, Instant /*now*/) {
  tell({AttachmentMessage::location, eid, from, to});
}

bool RingEntity::receive() {
  return reader_.drain([&](ByteView bytes) {
    FramePtr frame = network_.pool.make(Frame::Kind::packet);
    frame->keep(bytes);
    const bool parsed = decode(frame->bytes, Framing::relayed, frame->packet) == DecodeResult::ok;
    frame->in_vl = frame->packet.link.vl;
    taken_[frame->in_vl] += bytes.size();
    if (parsed && is_genuine(*frame)) {
      frame->measure(bytes.size());
      network_.capture_if_local(node_, *frame);
      node_.submit(entity_of(terms_.cna), std::move(frame), network_.now());
    } else {
      ++node_.counters.refused_from_entity;
      on_freed(*frame);
    }
  });
}

// The ICRC covers the UPI and the EIDs, so the device stamps them and the node checks.
bool RingEntity::is_genuine(const Frame& frame) const {
  const Packet& packet = frame.packet;
  const Node::Registration& own = node_.registration(entity_of(terms_.cna));
  if (packet.transport.mode == Transport::none) {
    return own.eid == terms_.eid && is_genuine_ip(packet);
  }
  const bool compact = packet.link.cfg == Cfg::cna16;
  const bool has_eids = packet.link.cfg == Cfg::cna24 || compact;
  const bool names_sender = has_eids && packet.transport.carries_data();
  const Eid sender = compact ? short_eid(own.eid) : own.eid;
  const std::uint8_t vl = packet.link.vl;
  return own.eid == terms_.eid && packet.network.source == terms_.cna &&
         (has_eids || packet.link.cfg == Cfg::bypass) && !packet.network.management &&
         (!names_sender || (packet.entity.source == sender && packet.entity.upi == own.upi)) &&
         vl == lane_of(packet.network.sl, terms_.layers) &&
         packet.payload.size <= std::max(terms_.mtu, max_management_size) &&
         taken_[vl] - freed_[vl] <= AttachmentMemory::allowance + max_frame_size;
}

// The source must be an address that leads back to this NIC.
bool RingEntity::is_genuine_ip(const Packet& packet) const {
  const IpRoutes& routes = network_.directory.ip;
  const std::uint8_t vl = packet.link.vl;
  return routes.find(IpPacket(packet.payload.view()).source()) == terms_.cna &&
         packet.network.npi == routes.npi_of(terms_.cna) &&
         vl == lane_of(vl / terms_.layers, terms_.layers) && packet.payload.size <= terms_.mtu &&
         taken_[vl] - freed_[vl] <= AttachmentMemory::allowance + max_frame_size;
}

void RingEntity::on_freed(const Frame& frame) {
  freed_[frame.in_vl] += frame.bytes.size();
  memory_.freed[frame.in_vl].store(freed_[frame.in_vl], std::memory_order_relaxed);
}

void RingEntity::deliver(FramePtr frame, Instant /*now*/) {
  if (!held_.empty() || !write(*frame)) held_.push(std::move(frame));
}

bool RingEntity::write(Frame& frame) {
  std::byte* room = writer_.reserve(frame.bytes.size());
  if (room == nullptr) return false;
  restamp(frame.packet, frame.bytes, true);
  copy_to(frame.bytes, room);
  node_.release(frame);
  full_since_.reset();
  unpublished_ = true;
  return true;
}

bool RingEntity::flush(Instant now) {
  while (!held_.empty() && write(*held_.front())) held_.pop();
  if (!held_.empty() && now - full_since_.emplace(full_since_.value_or(now)) >= max_stall) {
    for (; !held_.empty(); ++node_.counters.entity_stalled) node_.release(*held_.pop());
  }
  const bool wrote = std::exchange(unpublished_, false);
  if (wrote && writer_.publish()) tell({});
  while (!outbox_.empty() && send_bytes(socket_, bytes_in(std::as_const(outbox_.front())))) {
    outbox_.pop_front();
  }
  return wrote;
}

}  // namespace softub
