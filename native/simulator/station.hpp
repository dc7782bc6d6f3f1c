#pragma once

#include "carriers/cables/network.hpp"
#include "protocol/endpoint.hpp"
#include "simulator/model.hpp"

namespace softub {

// An endpoint with no device around it and no memory behind it. A node has one for each role.
class Station : Entity, Host {
 public:
  // Also its Entity number.
  enum class Role : std::uint8_t { urma = 1, memory = 2 };
  static constexpr std::uint32_t token_id = 1;

  class Owner {
   public:
    virtual ~Owner() = default;
    // Called between packets, so it may post more.
    virtual void on_complete(Request& request) = 0;
    virtual Station& station_at(Address cna) = 0;
  };

  ~Station() override;
  Station(const Station&) = delete;
  Station& operator=(const Station&) = delete;

  Address cna() const { return cna_; }
  Endpoint& endpoint() { return endpoint_; }
  // By whichever ports the route table gives.
  virtual std::shared_ptr<Peer> peer(Station& far, std::uint8_t service_level) = 0;
  // Call after posting.
  virtual void flush() = 0;

 protected:
  Station(Network& network, Node& node, Role role, std::uint32_t mtu, const StationModel& model,
          Owner& owner);

  void deliver(FramePtr frame, Instant now) override;
  FramePtr next_frame(std::uint16_t port, std::uint8_t vl);
  void arm_timer();

  Network& network_;
  Node& node_;
  const StationModel& model_;
  Owner& owner_;
  const Address cna_;
  Endpoint endpoint_;

 private:
  void on_move(Eid /*eid*/, Address /*from*/, Address /*to*/, Instant /*now*/) override {}
  void reroute() override;

  void on_complete(Request& request) override { completed_.push_back(&request); }
  Response take_receive(const TransactionHeader& header, std::optional<std::uint32_t> token,
                        const Arrival& arrival, Receive& receive) override;
  bool on_receive(Receive& /*receive*/, const Arrival& /*arrival*/) override { return true; }
  void return_receive(Receive& /*receive*/) override {}
  RouteLimits limits(const Route& /*route*/) override { return limits_; }

  void measure(Frame& frame) const;
  void settle();

  RouteLimits limits_;
  Network::TimerId timer_;
  Fifo<Request*> completed_;
};

// Writes, reads and sends, on RTP channels whose packets the node's ports pull.
class UrmaStation final : public Station {
 public:
  UrmaStation(Network& network, Node& node, const StationModel& model, Owner& owner);

  std::shared_ptr<Peer> peer(Station& far, std::uint8_t service_level) override;
  // Opens channels between given ports, and returns this end and the other.
  std::pair<Peer*, Peer*> join(UrmaStation& far, const ChannelGroup& group);
  void flush() override;

 private:
  LaneSet waiting_lanes(std::uint16_t port) const override { return endpoint_.waiting_lanes(port); }
  std::uint32_t waiting_channels(std::uint16_t port, std::uint8_t vl) override {
    return endpoint_.waiting_channels(port, vl);
  }
  FramePtr pull(std::uint16_t port, std::uint8_t vl, Instant now) override;
  void expect(std::uint16_t port, const Packet* packet, int step) override;
  std::uint16_t egress(const Route& route) override;
  Endpoint* instant_setup(const Route& route, Route& back) override;

  // By port, the lanes that have been pulled.
  std::vector<LaneSet> begun_;
};

// Loads and stores, as TP bypass packets that it hands to the node at once.
class MemoryStation final : public Station {
 public:
  MemoryStation(Network& network, Node& node, const StationModel& model, Owner& owner);

  std::shared_ptr<Peer> peer(Station& far, std::uint8_t service_level) override;
  void flush() override;

 private:
  void deliver(FramePtr frame, Instant now) override;
  void expect(std::uint16_t port, const Packet* packet, int step) override;

  std::uint8_t requests_sprayed_ = 0;
  std::uint16_t last_request_count_ = 0;
};

}  // namespace softub
