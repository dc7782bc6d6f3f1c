#include "carriers/cables/trunks.hpp"

#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

constexpr int trunk_runs_per_receive = 16;
// Every IPv4 path carries this much.
constexpr std::uint32_t least_path_mtu = 576;

// Before each piece of a frame.
struct Header {
  static constexpr std::size_t size = 12;

  template <typename Cursor>
  void lay_out(Cursor& c) {
    c.template word<4>([&](auto& f) {
      f(0, 8, version);
      f(8, 1, first);
      f(9, 1, last);
      f(10, 1, sealed);
      f(14, 2, kind);
      f(16, 16, run);
    });
    whole<4>(c, cable);
    whole<4>(c, sequence);
  }

  std::uint8_t version = Trunks::version;
  bool first = false;
  bool last = false;
  bool sealed = false;
  Frame::Kind kind{};
  std::uint16_t run = 0;
  std::uint32_t cable = 0;
  std::uint32_t sequence = 0;
};

bool parse(Frame& frame) {
  frame.flits = frame.bytes.size() / flit_size;
  if (!frame.needs_credit()) return true;
  const bool parsed = frame.kind == Frame::Kind::management
                          ? decode_management(frame.bytes, frame.packet)
                          : decode(frame.bytes, Framing::relayed, frame.packet) == DecodeResult::ok;
  if (parsed) frame.measure(frame.bytes.size());
  return parsed;
}

}  // namespace

Trunks::Trunks(Network& network, Address address, std::uint32_t count, SharedKey key, bool trusted)
    : network_(network), socket_(address), key_(std::move(key)), link_(network.options.link) {
  // What is unacknowledged should fit in the far socket, or bursts would be lost there.
  link_.retry_depth =
      std::clamp(socket_.buffer_size() / flit_size / std::max(count, 1U), 2048U, 32768U);
  link_.retry_timeout = 50ms;
  link_.max_silence = 2s;
  if (!key_ && !trusted) users_.emplace(socket_);
}

void Trunks::add(std::uint32_t number, Node& node, std::uint16_t port, const Cable& cable,
                 Address peer) {
  Trunk& trunk =
      trunks_[number] = {&node, port, number, peer, &parts_.try_emplace(peer, *this).first->second};
  LinkOptions link = link_;
  link.retry_timeout += 2 * cable.delay;
  network_.connect(node, port, cable, link, [this, &trunk](Frame& frame) { send(trunk, frame); });
}

const Counters* Trunks::counters(const Node& node, std::uint16_t port) const {
  for (const auto& [number, trunk] : trunks_) {
    if (trunk.node == &node && trunk.port == port) return &trunk.far->counters;
  }
  return nullptr;
}

void Trunks::send_exchange(Address to, ByteView datagram, Instant /*now*/) {
  copy_to(datagram, runs_.add(to, datagram.size()).data());
}

bool Trunks::admits(Address part, Instant now) {
  return !users_ || users_->admits(part, now, "the trunks to");
}

void Trunks::send(Trunk& trunk, Frame& frame) {
  const std::size_t overhead = Header::size + (key_ ? cip_overhead : 0);
  // Asked again with each training signal, since the route may have changed or only just come.
  if (frame.kind == Frame::Kind::training) {
    trunk.piece = std::max(path_mtu(trunk.peer), least_path_mtu) - ip_udp_size - overhead;
  }
  const Instant now = key_ || users_ ? monotonic_now() : Instant{};
  Association* keys = key_ ? trunk.far->cip.toward(trunk.peer, now) : nullptr;
  // Until there are keys, a frame is as good as lost.
  if (frame.damaged || (key_ && keys == nullptr) || !admits(trunk.peer, now)) {
    ++trunk.sent;
    return;
  }
  if (frame.needs_credit()) restamp(frame.packet, frame.bytes, frame.kind == Frame::Kind::packet);
  // Pieces of one size can leave in one run.
  const std::size_t pieces = (frame.bytes.size() + trunk.piece - 1) / trunk.piece;
  const std::size_t piece = (frame.bytes.size() + pieces - 1) / pieces;
  for (ByteView rest = frame.bytes; !rest.empty();) {
    const std::size_t size = std::min(piece, rest.size());
    Header header{.first = rest.size() == frame.bytes.size(),
                  .last = size == rest.size(),
                  .sealed = keys != nullptr,
                  .kind = frame.kind,
                  .run = run_,
                  .cable = trunk.number,
                  .sequence = trunk.sent++};
    const ByteSpan datagram = runs_.add(trunk.peer, overhead + size);
    BitWriter writer(datagram.data());
    header.lay_out(writer);
    if (keys != nullptr) {
      keys->seal(datagram, Header::size, trunk.number, 0, {rest.first(size)});
    } else {
      copy_to(rest.first(size), writer.position());
    }
    rest = rest.subspan(size);
  }
}

bool Trunks::receive() {
  int runs = 0;
  for (; runs < trunk_runs_per_receive; ++runs) {
    const auto run = socket_.receive(incoming_.span());
    if (!run) break;
    const Instant now = monotonic_now();
    for (ByteSpan rest = incoming_.span().first(run->bytes.size()); !rest.empty();) {
      const std::size_t size = std::min(run->segment, rest.size());
      on_datagram(run->peer, rest.first(size), now);
      rest = rest.subspan(size);
    }
  }
  // A part that is not running shows as silence.
  while (socket_.take_unreachable()) {
  }
  return runs != 0;
}

void Trunks::on_datagram(Address from, ByteSpan datagram, Instant now) {
  const auto part = parts_.find(from);
  if (part == parts_.end() || !admits(from, now)) return;
  auto& [counters, cip] = part->second;
  if (cip.exchange(from, datagram, now)) return;
  Header header;
  BitReader reader(datagram);
  header.lay_out(reader);
  ByteView piece = reader.rest();
  if (header.sealed) {
    const auto opened = cip.open(from, datagram, Header::size, header.cable, now);
    if (!opened) return;
    piece = *opened;
  } else if (key_) {
    // A refusal would be longer than a training signal. This end's own requests tell the other.
    ++counters.auth_failures;
    return;
  }
  const auto found = trunks_.find(header.cable);
  if (!reader.ok() || header.version != version || found == trunks_.end()) return;
  Trunk& trunk = found->second;
  if (from != trunk.peer) return;

  // A datagram that comes twice, or late, has been counted already.
  const bool same_run = std::exchange(trunk.far_run, header.run) == header.run;
  if (same_run && static_cast<std::int32_t>(header.sequence - trunk.expected) < 0) return;
  if (std::exchange(trunk.expected, header.sequence + 1) != header.sequence) {
    trunk.arriving.reset();
    network_.receive(*trunk.node, trunk.port, {});
  }
  if (header.first) trunk.arriving = network_.pool.make(header.kind);
  if (!trunk.arriving) return;
  std::vector<std::byte>& bytes = trunk.arriving->bytes;
  bytes.insert(bytes.end(), piece.begin(), piece.end());
  if (!header.last && bytes.size() <= max_frame_size) return;
  FramePtr frame = std::move(trunk.arriving);
  network_.receive(*trunk.node, trunk.port, parse(*frame) ? std::move(frame) : nullptr);
}

}  // namespace softub
