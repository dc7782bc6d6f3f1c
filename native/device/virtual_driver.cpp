#include "device/virtual_driver.hpp"

namespace softub {
namespace {

class VirtualDriver final : public Driver {
 public:
  VirtualDriver(Device& device, std::shared_ptr<VirtualNetwork> network, Address node,
                const RouteLimits& limits)
      : network_(std::move(network)), node_(node), limits_(limits) {
    network_->attach(node, &device.endpoint(), [this, &device] {
      // There is no direct path here, so the lock is never let go and need not be this device's.
      Guard unused;
      device.tasks().run(unused, now());
    });
  }

  Instant now() override { return network_->now(); }
  RouteLimits limits(const Route& /*route*/) override { return limits_; }
  bool carries(Transport /*transport*/) const override { return true; }

  Endpoint* instant_setup(const Route& route, Route& back) override {
    back = {route.port, node_};
    return network_->options.instant_setup ? network_->endpoint(route.address) : nullptr;
  }

  // One channel from each port.
  bool resolve(Target& target) override {
    for (std::size_t port = target.routes.size(); port < network_->port_count(node_); ++port) {
      target.routes.push_back({static_cast<std::uint16_t>(port), flat_address(target.eid)});
    }
    target.path = PathKind::wire;
    target.reason = "the device is in a simulation";
    target.mtu = limits_.mtu;
    return true;
  }

  void doorbell(bool /*urgent*/) override { network_->kick(node_); }
  void poll(Guard& /*guard*/) override {}

  bool wait(Guard& /*guard*/, const std::function<bool()>& done, Instant deadline) override {
    if (!done()) network_->kick(node_);
    while (!done() && network_->step(deadline)) {
    }
    return done();
  }

  // Like pulling its cables: peers learn of it by their timeouts.
  void stop(Guard& /*guard*/) override { network_->attach(node_, nullptr, {}); }

 private:
  std::shared_ptr<VirtualNetwork> network_;
  Address node_;
  RouteLimits limits_;
};

}  // namespace

std::shared_ptr<Device> open_virtual(const std::shared_ptr<VirtualNetwork>& network, Address node,
                                     const Profile& profile, const RouteLimits& limits,
                                     std::uint64_t seed) {
  if (network->endpoint(node) != nullptr || network->port_count(node) == 0) {
    throw Error(Error::invalid, "the node must have a link, and no other device");
  }
  Random random(Random(seed).next() + node);
  const Eid eid{random.next(), node};
  return make_fork_safe<Device>(eid, profile, random.next(), [&](Device& device) {
    return std::make_unique<VirtualDriver>(device, network, node, limits);
  });
}

}  // namespace softub
