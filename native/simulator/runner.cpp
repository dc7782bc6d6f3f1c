#include "simulator/runner.hpp"

namespace softub {
namespace {

// Beyond this lie only the timers that a simulation has turned off.
constexpr Duration horizon = 12h;
constexpr std::uint32_t sends_outstanding = 64;
constexpr std::uint64_t first_thread_stream = std::uint64_t{1} << 32;

bool is_memory(const Transfer& transfer) {
  return transfer.kind == Transfer::store || transfer.kind == Transfer::load;
}

Opcode opcode_of(Transfer::Kind kind) {
  if (kind == Transfer::send) return Opcode::send;
  return kind == Transfer::read || kind == Transfer::load ? Opcode::read : Opcode::write;
}

}  // namespace

Runner::Runner(Network& network, const StationModel& model, std::vector<ChannelGroup> groups)
    : network_(network),
      model_(model),
      groups_(std::move(groups)),
      group_ends_(groups_.size()),
      timer_(network.add_timer([this] { start_due(); })) {}

Runner::~Runner() { network_.remove_timer(timer_); }

void Runner::add(const Transfer& transfer, std::int64_t phase,
                 std::span<const std::int64_t> after) {
  const auto number_of = [&](std::int64_t name) {
    const auto [entry, is_new] = phase_numbers_.try_emplace(name, phases_.size());
    if (is_new) phases_.emplace_back();
    return entry->second;
  };
  for (const std::int64_t name : after) {
    phases_[number_of(name)].dependants.push_back(transfers_.size());
  }
  ++phases_[progress_.emplace_back(Progress{.phase = number_of(phase)}).phase].unfinished;
  transfers_.push_back(transfer);
}

void Runner::begin() {
  for (const Phase& phase : phases_) {
    for (const std::uint32_t number : phase.dependants) {
      progress_[number].waiting += phase.unfinished != 0 ? 1 : 0;
    }
  }
  for (std::uint32_t number = 0; number < transfers_.size(); ++number) {
    if (progress_[number].waiting == 0) make_ready(number);
  }
}

Runner::Outcome Runner::run(Deadline limit, bool left_alone, std::uint64_t events) {
  if (!std::exchange(begun_, true)) begin();
  for (; completed_ < transfers_.size(); --events) {
    if (failed_) return Outcome::failed;
    if (events == 0) return Outcome::paused;
    if (network_.run_next(limit.value_or(network_.now() + horizon))) continue;
    const Deadline next = network_.next_event();
    if (left_alone && (!next || *next - network_.now() > horizon)) return Outcome::stuck;
    network_.step(limit.value_or(network_.now()));
    return Outcome::paused;
  }
  return Outcome::done;
}

void Runner::make_ready(std::uint32_t number) {
  const Transfer& transfer = transfers_[number];
  starts_.push({network_.now() + transfer.delay, transfer.id, number});
  network_.arm(timer_, starts_.top().time);
}

void Runner::start_due() {
  while (!starts_.empty() && starts_.top().time <= network_.now()) {
    const std::uint32_t number = starts_.top().transfer;
    starts_.pop();
    start(number);
  }
  for (const auto& [group, end] : std::exchange(unranked_, {}))
    end.first->endpoint().rank_last(*end.second);
  // Only now, so that none of the transfers that start together has a head start.
  for (Peer* peer : std::exchange(undealt_, {})) peer->deal_segments();
  if (!starts_.empty()) network_.arm(timer_, starts_.top().time);
}

Station& Runner::station(std::uint32_t node, Station::Role role) {
  Node& host = network_.node(node);
  std::unique_ptr<Station>& slot = stations_[host.cna + static_cast<Address>(role)];
  if (slot) return *slot;
  Owner& owner = *this;
  if (role == Station::Role::urma) {
    slot = std::make_unique<UrmaStation>(network_, host, model_, owner);
  } else {
    slot = std::make_unique<MemoryStation>(network_, host, model_, owner);
  }
  return *slot;
}

Station& Runner::station_at(Address cna) { return *stations_.at(cna); }

void Runner::start(std::uint32_t number) {
  const Transfer& transfer = transfers_[number];
  progress_[number].start = network_.now();
  const auto stream = [&](std::uint64_t key, Station::Role role, std::uint64_t piece,
                          std::uint32_t requests) -> Stream& {
    Station& near = station(transfer.source, role);
    return streams_.try_emplace(key, near, ++streams_made_, piece, requests).first->second;
  };

  if (transfer.kind == Transfer::compute) {
    finish(number);
  } else if (!is_memory(transfer)) {
    const std::uint64_t piece = transfer.kind == Transfer::send ? max_send_size : UINT64_MAX;
    enqueue(stream(number, Station::Role::urma, piece, sends_outstanding), number, transfer.size);
  } else {
    const bool loads = transfer.kind == Transfer::load;
    const auto [piece, requests] = loads ? model_.loads : model_.stores;
    const std::uint64_t key =
        first_thread_stream + 4 * std::uint64_t{transfer.source} + (loads ? 2 : 0);
    const std::uint64_t half = transfer.size / 2;
    if (half != 0) enqueue(stream(key, Station::Role::memory, piece, requests), number, half);
    enqueue(stream(key + 1, Station::Role::memory, piece, requests), number, transfer.size - half);
  }
}

void Runner::enqueue(Stream& stream, std::uint32_t number, std::uint64_t size) {
  ++unfinished_[number];
  stream.parts.push_back({number, size});
  post(stream);
}

std::shared_ptr<Peer> Runner::peer_for(const Transfer& transfer, Station& near) {
  const auto role = is_memory(transfer) ? Station::Role::memory : Station::Role::urma;
  Station& far = station(transfer.destination, role);
  if (transfer.group < 0 || is_memory(transfer)) return near.peer(far, transfer.priority);
  const ChannelGroup& group = groups_.at(transfer.group);
  auto& [a, b] = group_ends_[transfer.group];
  const bool from_a = group.a == transfer.source;
  if (a == nullptr) {
    auto& at_a = static_cast<UrmaStation&>(from_a ? near : far);
    std::tie(a, b) = at_a.join(static_cast<UrmaStation&>(from_a ? far : near), group);
    unranked_[transfer.group] = {&far, from_a ? b : a};
  } else if (const auto end = unranked_.find(transfer.group);
             end != unranked_.end() && end->second.first == &near) {
    near.endpoint().rank_last(*unranked_.extract(end).mapped().second);
  }
  return (from_a ? a : b)->shared_from_this();
}

void Runner::post(Stream& stream) {
  for (; stream.room != 0 && !stream.parts.empty(); --stream.room) {
    Part& part = stream.parts.front();
    const Transfer& transfer = transfers_[part.transfer];
    if (!stream.peer) {
      stream.peer = peer_for(transfer, stream.station);
      if (!is_memory(transfer)) undealt_.push_back(stream.peer.get());
    }
    if (spare_pieces_.empty()) spare_pieces_.push_back(&pieces_.emplace_back());
    Piece& piece = *spare_pieces_.back();
    spare_pieces_.pop_back();

    const std::uint64_t size = std::min(part.left, stream.piece);
    piece = {};
    piece.stream = &stream;
    piece.transfer = part.transfer;
    piece.peer = stream.peer.get();
    piece.header = {.opcode = opcode_of(transfer.kind), .has_token = true};
    piece.header.token_id = Station::token_id;
    // A load brings a whole line, however little of it is wanted.
    piece.length = transfer.kind == Transfer::load ? stream.piece : size;
    piece.local = Buffers(nullptr, piece.length);
    stream.queue.post(piece, network_.now());
    stream.station.flush();

    part.left -= size;
    if (part.left != 0) {
      ++unfinished_[part.transfer];
    } else {
      stream.parts.pop_front();
      stream.peer.reset();
    }
  }
}

void Runner::on_complete(Request& request) {
  Piece& piece = static_cast<Piece&>(request);
  const std::uint32_t number = piece.transfer;
  if (piece.status != Status::success) failed_ = failed_.value_or(number);
  if (failed_) return;
  Stream& stream = *piece.stream;
  spare_pieces_.push_back(&piece);
  ++stream.room;
  post(stream);

  const auto left = unfinished_.find(number);
  if (--left->second != 0) return;
  unfinished_.erase(left);
  streams_.erase(number);
  finish(number);
}

void Runner::finish(std::uint32_t number) {
  progress_[number].completion = network_.now();
  ++completed_;
  Phase& phase = phases_[progress_[number].phase];
  if (--phase.unfinished != 0) return;
  for (const std::uint32_t dependant : std::exchange(phase.dependants, {})) {
    if (--progress_[dependant].waiting == 0) make_ready(dependant);
  }
}

}  // namespace softub
