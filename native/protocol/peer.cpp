#include "protocol/peer.hpp"

#include <algorithm>

namespace softub {

void Peer::submit(Request& request, Instant now) {
  if (busy_lanes == 0) context.activate(*this, now);
  SendQueue& queue = *request.queue;
  Lane* lane = find_lane(queue.id);
  if (lane == nullptr) {
    if (spare_lane_) {
      spare_lane_.key() = queue.id;
      lane = &lanes.insert(std::move(spare_lane_)).position->second;
    } else {
      lane = &lanes[queue.id];
    }
    lane->assign(queue, segments_issued);
    queue.peers.push_back(this);
  }
  lane->add(request);
  update(*lane);
}

Lane* Peer::find_lane(std::uint32_t rcid) {
  if (last_lane_ != nullptr && last_lane_->queue->id == rcid) return last_lane_;
  const auto found = lanes.find(rcid);
  return found != lanes.end() ? last_lane_ = &found->second : nullptr;
}

void Peer::update(Lane& lane) {
  if (lane.has_work() != lane.busy) {
    lane.busy = !lane.busy;
    busy_lanes += lane.busy ? 1 : -1;
    if (lane.busy) context.schedule(*this);
  }
  if (!lane.busy && !lane.context()) {
    remove(lane);
    return;
  }
  if (lane.deadline() && !lane.backing_off) {
    lane.backing_off = true;
    backing_off.push_back(&lane);
    context.schedule(*this);
  }
  if (lane.listed || !lane.can_issue()) return;
  lane.listed = true;
  if (lane.queue->mode == Mode::rol) {
    Path& path = *paths[lane.queue->id % paths.size()];
    path.lanes.push_back(&lane);
    context.wake(path);
  } else {
    shared_lanes.push_back(&lane);
    wake_paths();
  }
}

void Peer::remove(Lane& lane) {
  if (std::exchange(lane.busy, false)) --busy_lanes;
  if (std::exchange(lane.backing_off, false)) std::erase(backing_off, &lane);
  if (std::exchange(lane.listed, false)) {
    const auto is_it = [&](const Lane* other) { return other == &lane; };
    shared_lanes.erase_if(is_it);
    for (const auto& path : paths) path->lanes.erase_if(is_it);
  }
  std::erase(lane.queue->peers, this);
  last_lane_ = nullptr;
  spare_lane_ = lanes.extract(lane.queue->id);
}

bool Peer::abandon_lane(std::uint32_t rcid) {
  Lane& lane = lanes.at(rcid);
  if (const auto scid = lane.context()) release_context(*scid);
  const bool has_effect = std::ranges::any_of(lane.drain(), &Request::has_effect);
  remove(lane);
  spare_lane_ = {};
  return has_effect;
}

void Peer::release_context(std::uint16_t scid) {
  Operation release;
  release.header.requester = Requester::context;
  release.header.requester_id = scid;
  release.header.wants_context = true;
  paths.front()->replies.push_back(std::move(release));
  context.wake(*paths.front());
}

std::vector<Request*> Peer::drain_lanes() {
  // In order of RCID, so that a seed gives one trace whatever the hash table does.
  std::vector<std::uint32_t> rcids;
  rcids.reserve(lanes.size());
  for (const auto& [rcid, lane] : lanes) rcids.push_back(rcid);
  std::sort(rcids.begin(), rcids.end());

  std::vector<Request*> requests;
  for (const std::uint32_t rcid : rcids) {
    Lane& lane = lanes.at(rcid);
    const std::vector<Request*> more = lane.drain();
    requests.insert(requests.end(), more.begin(), more.end());
    remove(lane);
  }
  spare_lane_ = {};
  return requests;
}

void Peer::wake_paths() {
  for (const auto& path : paths) context.wake(*path);
}

void Peer::deal_segments() {
  for (std::uint32_t round = 0; round < context.profile.segments_held; ++round) {
    for (const auto& path : paths) path->fill_up(1);
  }
}

void Peer::tick_lanes(Instant now) {
  for (Lane* lane : std::exchange(backing_off, {})) {
    lane->backing_off = false;
    lane->tick(now);
    update(*lane);
  }
}

bool Peer::has_stuck_lane(Duration timeout, Instant now) {
  return std::ranges::any_of(lanes,
                             [&](auto& entry) { return entry.second.waited(now) >= timeout; });
}

Duration Peer::silence(Instant now) const {
  Duration longest = now - quiet_since;
  for (const auto& path : paths) {
    if (path->channel) longest = std::max(longest, path->channel->sender.waited(now));
  }
  return longest;
}

Deadline Peer::lane_deadline() {
  Deadline deadline;
  for (const Lane* lane : backing_off) deadline = earliest(deadline, lane->deadline());
  return deadline;
}

}  // namespace softub
