#include "carriers/trunks.hpp"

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
      f(14, 2, kind);
      f(16, 16, run);
    });
    whole<4>(c, cable);
    whole<4>(c, sequence);
  }

  std::uint8_t version = Trunks::version;
  bool first = false;
  bool last = false;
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

Trunks::Trunks(Network& network, Address address, std::uint32_t count)
    : network_(network), socket_(address), link_(network.options.link) {
  // What is unacknowledged should fit in the far socket, or bursts would be lost there.
  link_.retry_depth =
      std::clamp(socket_.buffer_size() / flit_size / std::max(count, 1U), 2048U, 32768U);
  link_.retry_timeout = 50ms;
  link_.max_silence = 2s;
}

void Trunks::add(std::uint32_t number, Node& node, std::uint16_t port, const Cable& cable,
                 Address peer) {
  Trunk& trunk = trunks_[number] = {&node, port, number, peer};
  LinkOptions link = link_;
  link.retry_timeout += 2 * cable.delay;
  network_.connect(node, port, cable, link, [this, &trunk](Frame& frame) { send(trunk, frame); });
}

void Trunks::send(Trunk& trunk, Frame& frame) {
  // Asked again with each training signal, since the route may have changed or only just come.
  if (frame.kind == Frame::Kind::training) {
    trunk.piece = std::max(path_mtu(trunk.peer), least_path_mtu) - ip_udp_size - Header::size;
  }
  if (frame.damaged) {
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
                  .kind = frame.kind,
                  .run = run_,
                  .cable = trunk.number,
                  .sequence = trunk.sent++};
    BitWriter writer(runs_.add(trunk.peer, Header::size + size).data());
    header.lay_out(writer);
    std::ranges::copy(rest.first(size), writer.position());
    rest = rest.subspan(size);
  }
}

bool Trunks::receive() {
  int runs = 0;
  for (; runs < trunk_runs_per_receive; ++runs) {
    const auto run = socket_.receive(incoming_.span());
    if (!run) break;
    for (ByteView rest = run->bytes; !rest.empty();) {
      const std::size_t size = std::min(run->segment, rest.size());
      on_datagram(run->peer, rest.first(size));
      rest = rest.subspan(size);
    }
  }
  // A part that is not running shows as silence.
  while (socket_.take_unreachable()) {
  }
  return runs != 0;
}

void Trunks::on_datagram(Address from, ByteView datagram) {
  Header header;
  BitReader reader(datagram);
  header.lay_out(reader);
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
  bytes.insert(bytes.end(), reader.rest().begin(), reader.rest().end());
  if (!header.last && bytes.size() <= max_frame_size) return;
  FramePtr frame = std::move(trunk.arriving);
  network_.receive(*trunk.node, trunk.port, parse(*frame) ? std::move(frame) : nullptr);
}

}  // namespace softub
