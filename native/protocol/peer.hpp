#pragma once

#include <memory>

#include "protocol/transaction/bypass.hpp"
#include "protocol/transaction/lane.hpp"
#include "protocol/transaction/responder.hpp"
#include "protocol/transaction/rota.hpp"
#include "protocol/transport/channel.hpp"

namespace softub {

// The request that is arriving on a channel. Its packets come one after another.
struct Inbound {
  enum State : std::uint8_t { idle, executing, parking, abandoned } state = idle;
  Execution execution;
};

// One channel to a peer, joined to the transaction layer.
struct Path final : ChannelUser {
  Path(Peer& owner, Route way) : peer(owner), route(way), heard_lbf(way.lbf) {}

  bool next_operation(std::uint32_t msn, Operation& operation) override;
  void fill(const Operation& operation, std::uint32_t index, Packet& packet) override;
  void delivered(const Operation& operation, Response response, Instant now) override;
  Response accept(const Packet& packet, bool placed, Instant now) override;
  bool place_early(const Packet& packet) override;

  std::uint32_t segment_size() const;
  std::uint32_t packets_for(std::uint32_t size) const;
  // Whether the transport's ack is this request's only answer.
  bool ack_answers(const TransactionHeader& request) const;

  // If the profile holds segments, takes up to `count` more.
  void fill_up(std::uint32_t count);
  // Fetches the memory that it points to.
  void expect() const;

  Peer& peer;
  // Its LBF changes when the channel fails over.
  Route route;
  std::uint8_t heard_lbf;
  std::uint16_t port = 0;
  // Its place in a fixed order of turns.
  std::uint32_t rank = 0;
  std::uint16_t packets_sprayed = 0;
  // What this end offers, or offered, in set-up.
  SetupMessage offer;
  // Empty until set-up is done.
  std::optional<Channel> channel;
  // ROL lanes, which keep to one channel, waiting for their turn.
  Fifo<Lane*> lanes;
  Fifo<Operation> replies;
  Inbound inbound;
  bool listed = false;

 private:
  void on_response(const Packet& packet, bool placed, Instant now);
  bool issue(std::uint32_t msn, Operation& operation);
  void hold_segments(std::uint32_t count);

  // Only if the profile holds segments.
  std::unique_ptr<Rota> rota_;
};

// Another device, and the channels to it: one, or a TPG of several.
struct Peer : std::enable_shared_from_this<Peer> {
  enum class State : std::uint8_t { closed, connecting, open, closing };

  Peer(Context& owner, Eid remote, Transport mode, std::vector<Route> ways)
      : context(owner), eid(remote), transport(mode), routes(std::move(ways)), responder(owner) {}

  void submit(Request& request, Instant now);
  Lane* find_lane(std::uint32_t rcid);
  // Call after anything that may have given the lane work or emptied it.
  void update(Lane& lane);
  // Returns whether some request of the lane has an effect.
  bool abandon_lane(std::uint32_t rcid);
  void release_context(std::uint16_t scid);
  // Removes every lane, and returns their requests.
  std::vector<Request*> drain_lanes();
  void wake_paths();
  // Where channels hold segments: gives one to each that has room, in order, until all are full.
  void deal_segments();
  // Lets lanes that have waited long enough send again.
  void tick_lanes(Instant now);
  Deadline lane_deadline();
  // Whether some lane has waited that long for one answer. Call it at intervals.
  bool has_stuck_lane(Duration timeout, Instant now);
  // For how long work toward it has made no progress.
  Duration silence(Instant now) const;

  Context& context;
  const Eid eid;
  const Transport transport;
  const std::vector<Route> routes;

  State state = State::closed;
  bool unscheduled = false;
  std::uint32_t busy_lanes = 0;
  std::vector<std::unique_ptr<Path>> paths;
  // Set when the other end opened the channels, and so is the one to close them when idle.
  std::optional<Duration> accepted_silence;
  // Its answers went unacknowledged for the timeout, and are not sent again until it is heard from.
  bool resting = false;
  // It has been given up, and its work fails once no packet of that can take effect any more.
  struct GivenUp {
    Loss loss;
    Instant until;
  };
  std::optional<GivenUp> given_up;
  // When the peer was last heard from, or became needed, whichever is later.
  Instant quiet_since;
  Deadline next_probe;
  // Its place among the endpoint's timers. The serial number breaks ties repeatably.
  Deadline scheduled;
  std::uint64_t serial = 0;

  // Lanes that any channel may serve, waiting for their turn.
  Fifo<Lane*> shared_lanes;
  // Lanes that wait to send a refused segment again.
  std::vector<Lane*> backing_off;
  std::unordered_map<std::uint32_t, Lane> lanes;
  // A new lane numbers its segments from here, so that it cannot take an old lane's answers.
  std::uint16_t segments_issued = 0;
  std::uint32_t hellos = 0;
  std::uint64_t group = 0;
  Responder responder;
  BypassTags bypass_tags;

 private:
  void remove(Lane& lane);
  Lane* last_lane_ = nullptr;
  // A lane's node is kept for the next one, since blocking calls make a lane for each request.
  std::unordered_map<std::uint32_t, Lane>::node_type spare_lane_;
};

}  // namespace softub
