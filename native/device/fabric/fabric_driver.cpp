#include "device/fabric/fabric_driver.hpp"

#include <poll.h>
#include <unistd.h>

#include "device/config/text.hpp"
#include "device/drivers/live_driver.hpp"
#include "device/fabric/attachment.hpp"
#include "device/fabric/eid_cache.hpp"
#include "os/unix_socket.hpp"
#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

// Longer than the fabric itself waits for a UBFM.
constexpr Duration attach_timeout = 30s;
constexpr Duration attach_slice = 50ms;
constexpr int packets_per_transmit = 64;

Fd connect_to(const std::string& fabric, Instant deadline) {
  Fd socket = open_unix_socket();
  const AbstractName name("softub-fabric-" + std::to_string(geteuid()) + "-" + fabric);
  while (connect(socket.get(), name.get(), name.size) < 0) {
    if (errno != EAGAIN || deadline <= monotonic_now()) {
      reject("no fabric named " + quoted(fabric) +
             " is running for this user in this network namespace; start it here with `softub "
             "fabric up`, or run this where it was started");
    }
    usleep(1000);
  }
  if (!same_user_peer(socket)) reject("the fabric " + quoted(fabric) + " is another user's");
  return socket;
}

}  // namespace

Attachment attach_to_fabric(const Settings& settings) {
  const Instant deadline = monotonic_now() + attach_timeout;
  Fd socket = connect_to(settings.fabric, deadline);
  std::string hello = "attach " + std::to_string(attachment_version);
  for (const auto& [key, value] : settings.placement)
    hello.append("\n").append(key).append("=").append(value);
  if (settings.key) hello.append("\nkey=").append(std::to_string(settings.key->id));
  send_bytes(socket, std::as_bytes(std::span(hello)));

  std::array<char, 4096> answer{};
  Fd file;
  std::optional<std::size_t> size = 0;
  for (Instant now = monotonic_now(); size == 0 && now < deadline; now = monotonic_now()) {
    pollfd readable{socket.get(), POLLIN, 0};
    if (poll(&readable, 1, attach_slice / 1ms) <= 0) settings.while_waiting();
    size = receive_bytes(socket, std::as_writable_bytes(std::span(answer)), file);
  }

  const std::string about = "opening a device on the fabric " + quoted(settings.fabric) + ": ";
  constexpr std::string_view refused = "refused ";
  const std::string_view text(answer.data(), size.value_or(0));
  if (text.starts_with(refused)) {
    constexpr std::string_view field = "\nkind=";
    const std::string why(text.substr(refused.size()));
    const std::size_t end = why.rfind(field);
    reject(about + why.substr(0, end),
           end == std::string::npos ? "" : why.substr(end + field.size()));
  }
  if (text.empty()) reject(about + "it did not answer; look at it with `softub fabric show`");
  Welcome welcome;
  std::memcpy(&welcome, answer.data(), sizeof welcome);
  if (text.size() != sizeof welcome || welcome.version != attachment_version || !file) {
    reject(about + "it was started by another version of softub; start it again with this one");
  }
  return {std::move(socket), Mapping(file, sizeof(AttachmentMemory), true), welcome.terms};
}

namespace {

// One port, on which the node chooses the way.
class FabricDriver final : public LiveDriver {
 public:
  FabricDriver(Device& device, const Settings& settings, Attachment attachment)
      : LiveDriver(device, settings),
        endpoint_(device.endpoint()),
        attachment_(std::move(attachment)),
        memory_(*reinterpret_cast<AttachmentMemory*>(attachment_.mapping.data())),
        cache_(device, spread_routes(attachment_.terms.channels), attachment_.terms.mtu,
               [this](Eid eid) { return tell({AttachmentMessage::question, eid}); }) {
    endpoint_.add_port(attachment_.terms.cna, 4);
    start();
  }

  // Nothing is lost on working links, and an ack may wait for three processes to get a core.
  RouteLimits limits(const Route& /*route*/) override {
    const FabricTerms& terms = attachment_.terms;
    return {terms.mtu, 2 << 20, terms.min_rto + 100ms, terms.line_rate};
  }
  bool is_lossless() const override { return true; }
  std::size_t channels() const override { return attachment_.terms.channels; }

  bool resolve(Target& target) override {
    if (attachment_.socket) return cache_.resolve(target);
    target.loss = Loss::fabric_gone;
    return true;
  }

  void doorbell(bool /*urgent*/) override {
    if (stopped()) return;
    transmit(monotonic_now());
    leave(monotonic_now(), true);
  }

 private:
  bool tell(const AttachmentMessage& message) const {
    return send_bytes(attachment_.socket, bytes_in(message));
  }

  bool receive(Instant now) override {
    std::optional<StallGuard::Scope> scope;
    const bool any = reader_.drain([&](ByteView frame) {
      if (!scope) scope.emplace(stall_guard(), now);
      Packet packet;
      const DecodeResult result = decode(frame, Framing::native, packet);
      if (result == DecodeResult::ok) {
        endpoint_.receive(Route::any_port, packet, scope->now);
      } else {
        Counters& counters = endpoint_.counters;
        ++(result == DecodeResult::bad_icrc ? counters.icrc_errors : counters.malformed);
      }
    });
    endpoint_.finish_receiving(now);
    return any;
  }

  LaneSet sendable_lanes() const {
    LaneSet lanes = endpoint_.waiting_lanes(0);
    for (LaneSet left = lanes; left != 0; left &= left - 1) {
      const int vl = std::countr_zero(left);
      const std::uint32_t held = sent_[vl] - memory_.freed[vl].load(std::memory_order_relaxed);
      if (held >= AttachmentMemory::allowance) lanes &= ~lane_bit(vl);
    }
    return lanes;
  }

  bool transmit(Instant now) override {
    int count = 0;
    while (count < packets_per_transmit && endpoint_.may_send(0)) {
      const LaneSet lanes = sendable_lanes();
      blocked_ = lanes == 0 || !writer_.has_room(max_frame_size);
      if (blocked_) break;
      lane_ = next_lane(lanes, lane_);
      Packet packet;
      if (!endpoint_.pull(0, now, packet, lane_)) continue;
      std::byte* frame = writer_.reserve(encoded_size(packet, Framing::native));
      sent_[lane_] += encode(packet, Framing::native, frame);
      if (writer_.publish()) tell({});
      ++count;
    }
    return count != 0;
  }

  void serve_sockets(Instant now) override {
    while (attachment_.socket) {
      AttachmentMessage message;
      Fd unwanted;
      const auto size = receive_bytes(attachment_.socket, bytes_in(message), unwanted);
      if (size == 0) return;
      if (size == sizeof message && message.kind == AttachmentMessage::doorbell) continue;
      // A peer's last words come before the news that it has gone.
      receive(now);
      if (size == sizeof message) {
        const Loss refusal = message.kind == AttachmentMessage::wrong_partition
                                 ? Loss::wrong_partition
                             : message.kind == AttachmentMessage::not_allowed ? Loss::not_allowed
                                                                              : Loss::none;
        cache_.learn(message.eid, message.from, message.to, now, refusal);
        continue;
      }
      attachment_.socket = {};
      endpoint_.give_up_all(Loss::fabric_gone, now);
      device_.tasks().wake_parked();
      device_.raise(EventType::port_down);
      endpoint_.plugged = true;  // so that requests name the real cause
    }
  }

  int sockets() const override { return attachment_.socket.get(); }

  Deadline io_deadline() const override {
    if (!endpoint_.may_send(0) || !attachment_.socket) return {};
    return monotonic_now() + (blocked_ ? blocked_nap : Duration{});
  }

  bool fall_asleep() override { return reader_.fall_asleep(); }
  void wake_up() override { reader_.wake_up(); }
  void release(Instant /*now*/) override {
    // A child that is being started has a copy of the descriptor, and would keep the name in use.
    if (attachment_.socket) shutdown(attachment_.socket.get(), SHUT_RDWR);
    attachment_ = {.terms = attachment_.terms};
  }

  Endpoint& endpoint_;
  Attachment attachment_;
  AttachmentMemory& memory_;
  RingReader<AttachmentMemory::Ring> reader_{memory_.to_device};
  RingWriter<AttachmentMemory::Ring> writer_{memory_.to_node};
  std::array<std::uint32_t, virtual_lanes> sent_{};
  std::uint8_t lane_ = 0;
  bool blocked_ = false;
  EidCache cache_;
};

}  // namespace

std::shared_ptr<Device> open_on_fabric(const Settings& settings) {
  Attachment attachment = attach_to_fabric(settings);
  FabricTerms& terms = attachment.terms;
  settings.override(terms.timeout, terms.tunables);
  return make_fork_safe<Device>(
      terms.eid, terms.profile(), terms.tunables, secure_random(), [&](Device& device) {
        return std::make_unique<FabricDriver>(device, settings, std::move(attachment));
      });
}

}  // namespace softub
