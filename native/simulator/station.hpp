#pragma once

#include "carriers/network.hpp"
#include "protocol/endpoint.hpp"
#include "simulator/model.hpp"

namespace softub {

// An endpoint with no device around it and no memory behind it. A node has one for URMA, whose
// packets its ports pull, and one for loads and stores, which hands them over at once.
class Station final : Entity, Host {
 public:
  enum class Role : std::uint8_t { urma = 1, memory = 2 };
  static constexpr std::uint32_t token_id = 1;

  class Owner {
   public:
    virtual ~Owner() = default;
    // Called between packets, so it may post more.
    virtual void on_complete(Request& request) = 0;
    virtual Station& station_at(Address cna) = 0;
  };

  Station(Network& network, Node& node, Role role, const StationModel& model, Owner& owner);
  ~Station() override;
  Station(const Station&) = delete;
  Station& operator=(const Station&) = delete;

  Address cna() const { return cna_; }
  Endpoint& endpoint() { return endpoint_; }
  // By whichever ports the route table gives.
  std::shared_ptr<Peer> peer(const Station& far, std::uint8_t service_level);
  // Opens channels between given ports, and returns this end and the other.
  std::pair<Peer*, Peer*> join(Station& far, const ChannelGroup& group);
  // Call after posting.
  void flush();

 private:
  void deliver(FramePtr frame, Instant now) override;
  void on_move(Eid /*eid*/, Address /*from*/, Address /*to*/, Instant /*now*/) override {}
  LaneSet waiting_lanes(std::uint16_t port) const override;
  std::uint32_t waiting_channels(std::uint16_t port, std::uint8_t vl) override;
  FramePtr pull(std::uint16_t port, std::uint8_t vl, Instant now) override;
  void reroute() override;
  void expect(std::uint16_t port, const Packet* packet, int step) override;

  void on_complete(Request& request) override { completed_.push_back(&request); }
  Response take_receive(const TransactionHeader& header, std::optional<std::uint32_t> token,
                        Receive& receive) override;
  void on_receive(Receive& /*receive*/, const Arrival& /*arrival*/) override {}
  void return_receive(Receive& /*receive*/) override {}
  RouteLimits limits(const Route& /*route*/) override { return limits_; }
  std::uint16_t egress(const Route& route) override;
  Endpoint* instant_setup(const Route& route, Route& back) override;

  FramePtr next_frame(std::uint16_t port, std::uint8_t vl);
  void measure(Frame& frame) const;
  void settle();

  Network& network_;
  Node& node_;
  const Role role_;
  const StationModel& model_;
  Owner& owner_;
  const Address cna_;
  RouteLimits limits_;
  Endpoint endpoint_;
  Network::TimerId timer_;
  Fifo<Request*> completed_;
  // By port, the lanes that have been pulled.
  std::vector<LaneSet> begun_;
  std::uint8_t requests_sprayed_ = 0;
  std::uint16_t last_request_count_ = 0;
};

}  // namespace softub
