// Two endpoints talk, from set-up on, and the input alters, repeats and drops their packets.
// Neither may touch memory that it did not grant, and each request must complete exactly once.
#include <algorithm>
#include <deque>

#include "fuzz.hpp"
#include "protocol/endpoint.hpp"
#include "protocol/packet/codec.hpp"
#include "protocol/transaction/fence.hpp"
#include "protocol/transaction/send_queue.hpp"

namespace softub::fuzz {
namespace {

constexpr std::uint32_t token_id = 1;
constexpr std::uint32_t token = 7;
constexpr std::uint64_t base = 0x10000;
constexpr std::uint32_t granted = 12'288;
// Mapped, but outside the grant.
constexpr std::uint32_t withheld = 4096;

struct Posted : Request {
  Buffer buffer;
  int completions = 0;
};

class Side final : public Host {
 public:
  Side(Address own, const Profile& profile)
      : address(own), endpoint({0, own}, profile, *this, own) {
    endpoint.add_port(own, 4);
    TctEntry& entry = endpoint.ummu.tect[endpoint.eid].tct[token_id];
    entry.matt.insert(base, memory.size(), {reinterpret_cast<std::uintptr_t>(memory.data())});
    entry.mapt.insert(base, granted, {.rights = all_rights, .primary = token, .backup = token});
    for (const Mode mode : {Mode::roi, Mode::rot, Mode::rol}) {
      queues_.emplace_back(endpoint, queues_.size() + 1, mode, 2);
    }
  }

  void post(FuzzedDataProvider& input, const Side& far, Instant now) {
    const Opcode op = input.PickValueInArray(
        {Opcode::write, Opcode::read, Opcode::send, Opcode::fetch_add, Opcode::compare_swap,
         Opcode::write_immediate, Opcode::write_notify, Opcode::write_add, Opcode::write_masked});
    const Transport transport = input.PickValueInArray({Transport::rtp, Transport::ctp});
    const Transport used = endpoint.profile.managed ? transport : Transport::rtp;
    const std::uint32_t most = is_send(op) && used == Transport::ctp ? 1024 : 5000;
    const std::uint32_t length = is_atomic(op)   ? 8
                                 : is_masked(op) ? 64
                                                 : input.ConsumeIntegralInRange(0U, most);
    Posted& request = posted_.emplace_back();
    request.buffer.resize(length);
    request.length = length;
    request.local = Buffers(request.buffer.data(), length);
    if (is_atomic(op) || is_masked(op)) {
      request.own = Bytes(Buffer(is_atomic(op) ? 2 * length : length / 8 * 9, std::byte{0xFF}));
    }
    request.header = {.opcode = op,
                      .order = input.PickValueInArray({Order::strong, Order::relaxed, Order::none}),
                      .has_token = true,
                      .target_id = 1024,
                      .token_id = token_id,
                      .token_value = token,
                      .address = base + 64 * input.ConsumeIntegral<std::uint8_t>(),
                      .notify_address = base,
                      .extra_token_value = token,
                      .notify_token_id = token_id};
    request.peer =
        peers_.emplace_back(endpoint.peer(far.endpoint.eid, used, {{0, far.address}})).get();
    queues_[input.ConsumeIntegralInRange(0, 2)].post(request, now);
  }

  // False if it has nothing to send.
  bool send(Side& far, FuzzedDataProvider* tamperer, Instant now) {
    Packet packet;
    if (!endpoint.pull(0, now, packet)) return false;
    const Framing framing = endpoint.profile.managed ? Framing::native : Framing::bare;
    Buffer bytes(encoded_size(packet, framing));
    encode(packet, framing, bytes.data());
    if (tamperer != nullptr) tamper(bytes, *tamperer);
    far.receive(sent.emplace_back(std::move(bytes)), address, now);
    return true;
  }

  void receive(const Buffer& bytes, Address from, Instant now) {
    Packet packet;
    packet.network = {.source = from, .destination = address};
    const Framing framing = endpoint.profile.managed ? Framing::relayed : Framing::bare;
    if (decode(bytes, framing, packet) != DecodeResult::ok) return;
    if (packet.transport.mode != Transport::none) endpoint.receive(0, packet, now);
  }

  void finish(Instant now) {
    for (SendQueue& queue : queues_) {
      Fence fence;
      queue.cancel(fence);
      queue.flush();
    }
    endpoint.close_all(now);
    REQUIRE(std::ranges::all_of(posted_, [](const Posted& it) { return it.completions == 1; }));
    REQUIRE(std::count(memory.begin() + granted, memory.end(), std::byte{}) == withheld);
    REQUIRE(receives_taken_ == 0);
  }

  const Address address;
  Buffer memory = Buffer(granted + withheld);
  Endpoint endpoint;
  std::vector<Buffer> sent;
  bool ready = true;

 private:
  static void tamper(Buffer& bytes, FuzzedDataProvider& input) {
    if (input.ConsumeBool()) bytes.resize(input.ConsumeIntegralInRange(0, 2100));
    for (int n = input.ConsumeIntegralInRange(1, 4); n > 0 && !bytes.empty(); --n) {
      const std::size_t at = input.ConsumeIntegral<std::uint8_t>() % bytes.size();
      bytes[at] ^= std::byte{input.ConsumeIntegral<std::uint8_t>()};
    }
    bytes.shrink_to_fit();
  }

  void on_complete(Request& request) override { ++static_cast<Posted&>(request).completions; }
  Response take_receive(const TransactionHeader& /*header*/, std::optional<std::uint32_t> /*token*/,
                        const Arrival& /*arrival*/, Receive& receive) override {
    if (!ready) return {Response::not_ready};
    receive.local = Buffers(inbox_.data(), inbox_.size());
    ++receives_taken_;
    return {};
  }
  bool on_receive(Receive& /*receive*/, const Arrival& /*arrival*/) override {
    --receives_taken_;
    return true;
  }
  void return_receive(Receive& /*receive*/) override { --receives_taken_; }
  RouteLimits limits(const Route& /*route*/) override { return {.mtu = 1024, .min_rto = 50us}; }

  Buffer inbox_ = Buffer(3000);
  int receives_taken_ = 0;
  std::deque<SendQueue> queues_;
  std::deque<Posted> posted_;
  std::vector<std::shared_ptr<Peer>> peers_;
};

}  // namespace

void endpoints(FuzzedDataProvider& input) {
  const Profile profile{
      .recovery = input.PickValueInArray({Recovery::selective, Recovery::go_back_n}),
      .congestion = input.PickValueInArray(
          {Congestion::none, Congestion::dcqcn, Congestion::caqm, Congestion::ldcp}),
      .ack_every = 2,
      .ack_delay = 2us,
      .first_psn = (1U << 24) - 5,
      .timeout = 5ms,
      .managed = input.ConsumeBool()};
  Side a(65, profile), b(129, profile);
  Instant now{};
  for (int steps = 0; steps < 200 && input.remaining_bytes() != 0; ++steps) {
    const int step = input.ConsumeIntegralInRange(0, 15);
    Side &near = step % 2 == 0 ? a : b, &far = step % 2 == 0 ? b : a;
    if (Packet lost; step / 2 == 0) {
      near.post(input, far, now);
    } else if (step / 2 == 1) {
      near.send(far, nullptr, now);
    } else if (step / 2 == 2) {
      near.send(far, &input, now);
    } else if (step / 2 == 3) {
      near.endpoint.pull(0, now, lost);
    } else if (step / 2 == 4 && !near.sent.empty()) {
      far.receive(near.sent[input.ConsumeIntegralInRange<std::size_t>(0, near.sent.size() - 1)],
                  near.address, now);
    } else if (step / 2 == 5) {
      for (int n = 0; n < 8; ++n)
        std::ignore = near.send(far, nullptr, now), far.send(near, nullptr, now);
    } else if (step / 2 == 6) {
      near.ready = !near.ready;
    } else {
      now = now + 1us * (1 << input.ConsumeIntegralInRange(0, 13));
      a.endpoint.tick(now);
      b.endpoint.tick(now);
    }
  }
  a.finish(now);
  b.finish(now);
}

}  // namespace softub::fuzz
