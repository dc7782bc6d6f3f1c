#include "device/fabric/virtual_driver.hpp"

#include "device/fabric/eid_cache.hpp"
#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

std::vector<Route> routes_of(const VirtualDevice& description) {
  if (description.fixed_ports.empty()) return spread_routes(description.terms.channels);
  std::vector<Route> routes(description.fixed_ports.size());
  for (std::size_t port = 0; port < routes.size(); ++port) routes[port].port = port;
  return routes;
}

class Unlocked {
 public:
  explicit Unlocked(Guard& guard) : guard_(guard.owns_lock() ? &guard : nullptr) {
    if (guard_ != nullptr) guard_->unlock();
  }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() {
    if (guard_ != nullptr) guard_->lock();
  }

 private:
  Guard* guard_;
};

class VirtualDriver final : public Driver, Entity {
 public:
  VirtualDriver(Device& device, std::shared_ptr<Simulation> simulation, Node& node,
                const VirtualDevice& description)
      : device_(device),
        endpoint_(device.endpoint()),
        simulation_(std::move(simulation)),
        network_(simulation_->network),
        node_(node),
        cna_(description.terms.cna),
        channels_(description.terms.channels),
        limits_(description.limits),
        lookup_time_(description.lookup_time),
        cache_(device, routes_of(description), limits_.mtu, [this](Eid eid) { return ask(eid); }),
        timer_(network_.add_timer([this] { on_timer(); })) {
    for (int port = 0; port <= node.inner_port(); ++port) endpoint_.add_port(cna_, 1);
    for (const Faults& faults : description.fixed_ports) faults_.emplace_back(faults, 2us);
    network_.attach(node, entity_of(cna_), *this);
  }

  Instant now() override { return network_.now(); }
  RouteLimits limits(const Route& /*route*/) override { return limits_; }
  bool is_lossless() const override { return true; }
  std::size_t channels() const override { return channels_; }
  bool resolve(Target& target) override { return cache_.resolve(target); }

  std::uint16_t egress(const Route& route) override {
    return node_.egress(cna_, route.address, route.lbf, !endpoint_.profile.detours);
  }

  void doorbell(bool /*urgent*/) override { kick(); }
  void poll(Guard& /*guard*/) override {}

  bool wait(Guard& guard, const std::function<bool()>& done, Instant deadline) override {
    if (!done()) kick();
    // Threads take turns, so the lock only stands in the way of a guest.
    const Unlocked unlocked(guard);
    if (guest_.thread == std::this_thread::get_id()) {
      while (!done() && now() < deadline && !stopped_) {
        awaited_ = {&done, deadline};
        network_.arm(guest_timers_->deadline, deadline);
        guest_.suspend();
      }
    } else {
      while (!done() && network_.step(deadline)) {
      }
    }
    return done();
  }

  void notify() override {
    if (awaited_) network_.arm(guest_timers_->news, now());
  }

  void set_guest(const Guest& guest) override {
    guest_ = guest;
    if (guest_timers_) return;
    const auto look = [this] { look_after_guest(); };
    guest_timers_ = {network_.add_timer(look), network_.add_timer(look)};
  }

  void stop(Guard& guard) override {
    if (endpoint_.profile.managed) send_last_words();
    stopped_ = true;
    if (guest_timers_) {
      network_.remove_timer(guest_timers_->news);
      network_.remove_timer(guest_timers_->deadline);
      const Unlocked unlocked(guard);
      if (std::exchange(awaited_, {})) guest_.resume();
    }
    network_.remove_timer(timer_);
    network_.detach(node_, entity_of(cna_));
  }

 private:
  struct Awaited {
    const std::function<bool()>* done = nullptr;
    Instant deadline;
  };
  struct GuestTimers {
    Network::TimerId news = 0;
    Network::TimerId deadline = 0;
  };

  void look_after_guest() {
    if (!awaited_) return;
    if (now() < awaited_->deadline && !(*awaited_->done)()) {
      network_.arm(guest_timers_->deadline, awaited_->deadline);
      return;
    }
    awaited_.reset();
    guest_.resume();
  }

  void deliver(FramePtr frame, Instant now) override {
    const bool fixed = frame->in_port < faults_.size();
    if (frame->corrupt) {
      ++endpoint_.counters.icrc_errors;
    } else {
      endpoint_.receive(fixed             ? frame->in_port
                        : faults_.empty() ? Route::any_port
                                          : 0,
                        frame->packet, now);
      endpoint_.finish_receiving(now);
    }
    node_.release(*frame);
    kick();
  }

  void on_move(Eid eid, Address from, Address to, Instant now) override {
    cache_.learn(eid, from, to, now);
    network_.arm(timer_, now);
  }

  void reroute() override {
    endpoint_.reroute();
    network_.arm(timer_, now());
  }

  LaneSet waiting_lanes(std::uint16_t port) const override { return endpoint_.waiting_lanes(port); }
  std::uint32_t waiting_channels(std::uint16_t port, std::uint8_t vl) override {
    return endpoint_.waiting_channels(port, vl);
  }

  FramePtr pull(std::uint16_t port, std::uint8_t vl, Instant now) override {
    FramePtr frame = network_.pool.make(Frame::Kind::packet);
    if (endpoint_.pull(port, now, frame->packet, vl)) {
      finish(*frame, port);
    } else {
      frame.reset();
    }
    // A pull can complete a request, and so let others start.
    if (device_.tasks().has_runnable()) network_.arm(timer_, now);
    wake_ports();
    return frame;
  }

  void finish(Frame& frame, std::uint16_t port) {
    Packet& packet = frame.packet;
    frame.measure(encoded_size(packet, Framing::native));
    if (port < faults_.size()) {
      const FaultInjector::Fate fate = faults_[port].draw(endpoint_.counters);
      frame.copies = fate.copies;
      frame.corrupt = fate.corrupt;
      frame.extra_delay = fate.delay;
    }
    // An Entity that the UBFM has taken back sends nothing.
    if (node_.registration(entity_of(cna_)).eid != endpoint_.eid) packet.network.destination = 0;
    if (!simulation_->tap) {
      frame.keep_payload();
      return;
    }
    // Whoever watches the bytes gets the receiver to see only what the bytes say.
    frame.bytes.resize(encoded_size(packet, Framing::native));
    encode(packet, Framing::native, frame.bytes.data());
    packet = {};
    if (decode(frame.bytes, Framing::native, packet) != DecodeResult::ok) frame.corrupt = true;
    if (simulation_->tap(node_.index, frame.bytes)) return;
    // On a link with credits, a frame that vanished would take its credit with it.
    if (endpoint_.profile.managed) {
      frame.corrupt = true;
    } else {
      frame.copies = 0;
    }
  }

  void send_last_words() {
    for (int port = 0; port <= node_.inner_port(); ++port) {
      while (const LaneSet lanes = endpoint_.waiting_lanes(port)) {
        FramePtr frame = pull(port, std::countr_zero(lanes), now());
        if (frame) node_.submit(0, std::move(frame), now());
      }
    }
  }

  bool ask(Eid eid) {
    if (lookup_time_ == Duration::zero()) {
      cache_.learn(eid, 0, network_.directory.find(eid), now());
    } else {
      network_.arm(timer_, questions_.push_back({now() + lookup_time_, eid}).first);
    }
    return true;
  }

  void on_timer() {
    while (!questions_.empty() && questions_.front().first <= now()) {
      const Eid eid = questions_.pop_front().second;
      cache_.learn(eid, 0, network_.directory.find(eid), now());
    }
    if (!questions_.empty()) network_.arm(timer_, questions_.front().first);
    endpoint_.tick(now());
    kick();
  }

  void kick() {
    if (stopped_) return;
    // There is no direct path here, so the lock is never let go and need not be this device's.
    Guard unused;
    device_.tasks().run(unused, now());
    if (device_.tasks().has_runnable()) network_.arm(timer_, now());
    wake_ports();
  }

  void wake_ports() {
    notify();
    while (const auto port = endpoint_.take_woken_port()) network_.on_waiting(node_, *port);
    if (const Deadline due = earliest(endpoint_.deadline(), device_.tasks().deadline())) {
      network_.arm(timer_, *due);
    }
  }

  Device& device_;
  Endpoint& endpoint_;
  std::shared_ptr<Simulation> simulation_;
  Network& network_;
  Node& node_;
  Address cna_;
  std::size_t channels_;
  RouteLimits limits_;
  Duration lookup_time_;
  EidCache cache_;
  Network::TimerId timer_;
  std::vector<FaultInjector> faults_;
  Fifo<std::pair<Instant, Eid>> questions_;
  bool stopped_ = false;
  Guest guest_;
  std::optional<GuestTimers> guest_timers_;
  // Set while the guest is suspended.
  std::optional<Awaited> awaited_;
};

}  // namespace

VirtualDevice::VirtualDevice(const FabricTerms& fabric)
    : terms(fabric),
      profile(fabric.profile()),
      limits{.mtu = fabric.mtu, .min_rto = fabric.min_rto, .line_rate = fabric.line_rate} {
  profile.ack_every = 16;
  profile.ack_delay = 2us;
  profile.execution_allowance = {};
}

std::shared_ptr<Device> open_virtual(const std::shared_ptr<Simulation>& simulation, Node& node,
                                     const VirtualDevice& description) {
  const FabricTerms& terms = description.terms;
  return make_fork_safe<Device>(
      terms.eid, description.profile, terms.tunables, description.seed, [&](Device& device) {
        return std::make_unique<VirtualDriver>(device, simulation, node, description);
      });
}

}  // namespace softub
