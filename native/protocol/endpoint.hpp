#pragma once

#include <functional>
#include <map>
#include <memory>
#include <tuple>

#include "protocol/base/number_map.hpp"
#include "protocol/base/random.hpp"
#include "protocol/link/lanes.hpp"
#include "protocol/peer.hpp"
#include "protocol/transaction/mailbox.hpp"

namespace softub {

// With this many, an endpoint refuses those that peers open. It still opens its own up to the
// second, so that peers cannot keep it from reaching anyone.
inline constexpr std::size_t max_channels = 16384;
inline constexpr std::size_t max_channels_with_own = 2 * max_channels;
inline constexpr std::size_t max_group_size = 1024;

// The protocol of one device, with no socket, thread, lock or clock. A carrier gives it packets
// and the time, pulls packets when a port can send, and calls tick() at its deadline.
class Endpoint final : public Context {
 public:
  Endpoint(Eid own_eid, const Profile& own_profile, Host& own_host, std::uint64_t seed)
      : Context(own_eid, own_profile, own_host), random_(seed) {}

  // Ports are numbered in the order they are added. A channel may send `burst` packets in a row.
  std::uint16_t add_port(Address address, std::uint32_t burst);

  Address address(std::uint16_t port) const { return ports_[port].address; }

  // Nothing is sent until a request needs the peer.
  std::shared_ptr<Peer> peer(Eid remote, Transport transport, const std::vector<Route>& routes);

  // This end of the channels that `remote` has opened as `group`, or null.
  Peer* accepted(Eid remote, std::uint64_t group) const;

  // With Route::any_port, answers leave by whichever port the route table gives.
  void receive(std::uint16_t port, const Packet& packet, Instant now);
  // A carrier calls this after the packets that came together, before any other call. See Staging.
  void finish_receiving(Instant now) {
    if (is_storing() && !staging->finish(*this)) disown_requests(now);
  }
  bool is_storing() const { return staging != nullptr && staging->is_storing(); }
  // `packet` must be fresh. Its payload is valid until the next call on this endpoint.
  bool pull(std::uint16_t port, Instant now, Packet& packet, std::uint8_t vl = 0);
  bool may_send(std::uint16_t port) const { return waiting_lanes(port) != 0; }
  LaneSet waiting_lanes(std::uint16_t port) const { return ports_[port].waiting; }
  std::uint32_t waiting_channels(std::uint16_t port, std::uint8_t vl);
  // The stream of the channel with that local TPN has changed.
  void wake_channel(std::uint32_t tpn) { wake(*find_path(tpn)); }
  // A port that has been given work since it was last returned here.
  std::optional<std::uint16_t> take_woken_port();
  // Where turns are fixed: puts the peer's channels last, and lets that many turns go by.
  void rank_last(Peer& peer);
  void skip_turns(std::uint16_t port, std::uint8_t vl, std::uint32_t count);
  // Asks the host again for the port of every channel that is free to move.
  void reroute();

  // Fetches the memory that receiving `packet`, or else a pull, will need. It takes steps 1 to 3,
  // each of which reads what the one before has fetched.
  void expect(std::uint16_t port, const Packet* packet, int step);

  void tick(Instant now);
  Deadline deadline();

  // Fails all work that depends on the port and address of `route`.
  void lose_route(const Route& route, Loss loss, Instant now);
  // The same, for only the work that is still waiting for its channels to open.
  void refuse_route(const Route& route, Loss loss, Instant now);
  std::vector<std::shared_ptr<Peer>> peers_on(const Route& route) const;
  // Closes every channel and tells the other ends.
  void close_all(Instant now);
  // Fails all work, as soon as none of it can take effect any more.
  void give_up_all(Loss loss, Instant now);
  // Fails the messages that are half-way into an unwanted receive, and gives those back.
  void drop_receives(const std::function<bool(Receive&)>& unwanted);

  // Whether some response has yet to be sent or acknowledged.
  bool owes_replies() const;
  // Those that are not closed.
  const auto& peers() const { return active_; }

  // Sends one CTP packet under CFG 6, which belongs to no request: software deals with any answer.
  void send_compact(Eid remote, Address cna, const TransactionHeader& header, ByteView payload,
                    Instant now);
  // Answers a read or a write that went to a mailbox.
  void answer(const Mail& request, Response response, ByteView data, Instant now);

  // By TokenID, which is also the number of the message queue.
  std::map<std::uint32_t, Mailbox*> mailboxes;
  // Gets configuration requests. Without one they are told that there is no such target.
  Mailbox* configuration = nullptr;

  // While false, as when the port is down, whatever arrives is lost.
  bool plugged = true;

  void activate(Peer& peer, Instant now) override;
  void wake(Path& path) override;
  void schedule(Peer& peer) override;

 private:
  struct Notice {
    Route route;
    Eid eid;
    SetupMessage message;
  };
  // What waits for one virtual lane of one port.
  struct Queue {
    std::uint32_t sent_in_burst = 0;
    std::uint32_t last_rank = 0;
    Fifo<Path*> paths;
    Fifo<Notice> notices;
  };
  struct Port {
    // Of a lane that has been used.
    Queue& queue(std::uint8_t vl) { return vl == first_vl ? first : others[vl]; }

    Address address = 0;
    std::uint32_t burst = 1;
    LaneSet waiting = 0;
    bool woken = false;
    // Most ports only ever use one lane, so the first to be used is kept at hand.
    std::optional<std::uint8_t> first_vl;
    Queue first;
    std::vector<Queue> others;
  };

  Path* find_path(std::uint32_t tpn) {
    Path** found = paths_.find(tpn);
    return found != nullptr ? *found : nullptr;
  }
  void receive_reliable(const Route& from, const Packet& packet, Instant now);
  void receive_datagram(const Route& from, const Packet& packet, Instant now);
  bool take_mail(const Packet& packet, Instant now);
  void deliver(Peer& source, std::uint16_t port, const Packet& packet, Instant now);
  void tick(Peer& peer, Instant now);
  Deadline deadline_of(Peer& peer) const;
  void set_timer(Peer& peer);

  // Which packet leaves next, and by which port: endpoint_ports.cpp.
  std::uint16_t port_for(const Route& route);
  Queue& queue_for(std::uint16_t port, std::uint8_t service_level);
  void unlist(Path& path);
  void steer(Path& path, std::uint8_t lbf);
  void fail_over(Path& path);
  void notify(const Route& route, Eid remote, const SetupMessage& message);
  bool pull_channel(Port& port, Queue& queue, Instant now, Packet& packet);
  void pull_notice(Queue& queue, Packet& packet);
  void stamp(Packet& packet, const Route& route, Eid remote) const;

  // Channel set-up and closing: endpoint_setup.cpp.
  void open(Peer& peer, Instant now);
  void enrol(Peer& peer, Peer::State state, Instant now);
  Path& add_path(Peer& peer, const Route& route);
  void send_hellos(Peer& peer, Instant now);
  void on_setup(const Route& from, const EntityHeader& entity, const SetupMessage& message,
                Instant now);
  SetupMessage answer_hello(const Route& from, const EntityHeader& entity,
                            const SetupMessage& hello, Instant now);
  void open_channel(Path& path, const SetupMessage& theirs, Instant now);
  void on_welcome(Path& path, const SetupMessage& welcome, Instant now);
  void say_goodbye(Peer& peer, Loss reason, bool acknowledges = true);
  void disown_requests(Instant now);
  void give_up(Peer& peer, Loss loss, Instant now);
  void close(Peer& peer, Loss loss, Instant now);

  NumberMap<Path*> paths_;
  Random random_;
  std::vector<Port> ports_;
  Fifo<std::uint16_t> woken_;
  std::uint32_t ranks_ = 0;
  std::array<std::byte, SetupMessage::size> notice_bytes_{};

  // Peers that this end names, whether open or not.
  std::map<std::tuple<Eid, Transport, Route>, std::weak_ptr<Peer>> named_;
  std::size_t next_sweep_ = 64;
  // Peers that opened channels to this end, by EID and group.
  std::map<std::pair<Eid, std::uint64_t>, Peer*> accepted_;
  // Every peer that is not closed, by serial number.
  std::map<std::uint64_t, std::shared_ptr<Peer>> active_;
  std::uint64_t next_serial_ = 0;
  // Peers whose deadline is worked out when one is next asked for, and not for each packet.
  std::vector<Peer*> unscheduled_;
  // A peer's entry may be earlier than its true deadline, which saves moving it for each packet.
  std::map<std::pair<Instant, std::uint64_t>, Peer*> timers_;
};

}  // namespace softub
