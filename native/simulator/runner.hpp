#pragma once

#include <queue>
#include <unordered_map>

#include "simulator/station.hpp"

namespace softub {

// Runs transfers on a network, each when the phases that it waits for have completed.
class Runner final : Station::Owner {
 public:
  enum class Outcome : std::uint8_t { done, paused, stuck, failed };
  struct Progress {
    std::uint32_t phase = 0;
    // The phases that it still waits for.
    std::uint32_t waiting = 0;
    Deadline start;
    Deadline completion;
  };

  Runner(Network& network, const StationModel& model, std::vector<ChannelGroup> groups);
  ~Runner() override;
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  // Transfers are numbered in the order they are added, and all come before the first run().
  void add(const Transfer& transfer, std::int64_t phase, std::span<const std::int64_t> after);
  // Pauses at `limit`, or after that many events. It is never stuck unless nothing more will be
  // done to the network from outside.
  Outcome run(Deadline limit, bool left_alone, std::uint64_t events);

  const std::vector<Progress>& progress() const { return progress_; }
  std::size_t completed() const { return completed_; }
  // The transfer whose peer was lost.
  std::optional<std::uint32_t> failed() const { return failed_; }
  template <typename Visitor>
  void for_each_endpoint(Visitor visit) const {
    for (const auto& [cna, station] : stations_) visit(station->endpoint());
  }

 private:
  struct Phase {
    std::uint32_t unfinished = 0;
    std::vector<std::uint32_t> dependants;
  };
  // Bytes of a transfer that have yet to be posted.
  struct Part {
    std::uint32_t transfer = 0;
    std::uint64_t left = 0;
  };
  // A send queue and the window of requests that it keeps full. A URMA transfer has one to itself,
  // and the loads, or the stores, of one thread of a node share one.
  struct Stream {
    Stream(Station& owner, std::uint32_t id, std::uint64_t size, std::uint32_t requests)
        : station(owner), queue(owner.endpoint(), id, Mode::roi, 0), piece(size), room(requests) {}

    Station& station;
    SendQueue queue;
    const std::uint64_t piece;
    std::uint32_t room;
    Fifo<Part> parts;
    // Of the first part.
    std::shared_ptr<Peer> peer;
  };
  struct Piece : Request {
    Stream* stream = nullptr;
    std::uint32_t transfer = 0;
  };
  struct Start {
    Instant time;
    std::int64_t id = 0;
    std::uint32_t transfer = 0;
    friend auto operator<=>(const Start&, const Start&) = default;
  };

  void on_complete(Request& request) override;
  Station& station_at(Address cna) override;
  Station& station(std::uint32_t node, Station::Role role);

  void begin();
  void make_ready(std::uint32_t number);
  void start_due();
  void start(std::uint32_t number);
  void enqueue(Stream& stream, std::uint32_t number, std::uint64_t size);
  void post(Stream& stream);
  std::shared_ptr<Peer> peer_for(const Transfer& transfer, Station& near);
  void finish(std::uint32_t number);

  Network& network_;
  const StationModel model_;
  const std::vector<ChannelGroup> groups_;
  std::vector<std::pair<Peer*, Peer*>> group_ends_;
  // The far ends of groups that have just been opened. They join their ports' turns when a transfer
  // there needs them, or else after all that start together.
  std::map<std::int32_t, std::pair<Station*, Peer*>> unranked_;
  // The peers of the URMA transfers that have just started.
  std::vector<Peer*> undealt_;
  std::map<Address, std::unique_ptr<Station>> stations_;
  Network::TimerId timer_;

  std::vector<Transfer> transfers_;
  std::vector<Progress> progress_;
  std::unordered_map<std::int64_t, std::uint32_t> phase_numbers_;
  std::vector<Phase> phases_;
  std::priority_queue<Start, std::vector<Start>, std::greater<>> starts_;
  bool begun_ = false;
  std::size_t completed_ = 0;
  std::optional<std::uint32_t> failed_;

  // By transfer for URMA, and above those by node, thread and direction.
  std::unordered_map<std::uint64_t, Stream> streams_;
  std::uint32_t streams_made_ = 0;
  // For each transfer under way: its parts that wait, and its requests that are unanswered.
  std::unordered_map<std::uint32_t, std::uint32_t> unfinished_;
  std::deque<Piece> pieces_;
  std::vector<Piece*> spare_pieces_;
};

}  // namespace softub
