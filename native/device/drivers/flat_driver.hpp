#pragma once

#include "carriers/udp/carrier.hpp"
#include "device/direct/home.hpp"
#include "device/direct/user.hpp"
#include "device/drivers/live_driver.hpp"

namespace softub {

std::shared_ptr<Device> open_flat(const Settings& settings);

// The flat fabric: a UDP socket, and links to devices on this host.
class FlatDriver final : public LiveDriver {
 public:
  FlatDriver(Device& device, const Settings& settings, UdpSocket socket);

  RouteLimits limits(const Route& route) override;
  bool is_lossless() const override { return false; }
  bool resolve(Target& target) override;
  Owner owner_of(Eid peer) override;
  void doorbell(bool urgent) override;
  void recheck_leases(std::uint32_t token_id) override;
  bool divert_leases(Span span) override { return !io_ || io_->home.divert(span); }
  bool leases_busy(std::optional<std::uint32_t> token_id) override;
  bool bar_leases(Eid user, const Bar& bar) override;
  std::vector<Eid> linked() const override;

 private:
  // Everything that holds a descriptor.
  struct Io {
    Io(Device& device, const Settings& settings, std::unique_ptr<UdpCapture> capture, Fd listener,
       UdpSocket&& socket, StallGuard& stall_guard);

    UdpCarrier udp;
    LinkSet links;
    DirectHome home;
    DirectUser user;
  };

  bool has_lost_its_port(Eid peer) const;
  bool receive(Instant now) override;
  bool transmit(Instant now) override;
  void serve_sockets(Instant now) override;
  int sockets() const override { return io_->links.fd(); }
  std::array<int, 2> wire() const override;
  void on_wire(bool errors) override;
  bool awaits_bulk() const override;
  Deadline io_deadline() const override;
  bool fall_asleep() override { return io_->links.fall_asleep(); }
  void wake_up() override { io_->links.wake_up(); }
  void on_controller(bool running) override;
  void release(Instant now) override;

  PathKind path_;
  const char* wire_reason_ = nullptr;
  std::unique_ptr<Io> io_;
  // Some user was still in mid-copy when the device stopped.
  bool left_busy_ = false;
  // The socket is not polled for a device that has never used the wire.
  bool wire_in_use_ = false;
  std::uint32_t unsent_posts_ = 0;
};

}  // namespace softub
