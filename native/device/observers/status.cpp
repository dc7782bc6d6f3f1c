#include "device/observers/status.hpp"

#include <algorithm>
#include <cstdio>

#include "device/config/text.hpp"
#include "device/queues/jetty.hpp"

namespace softub {
namespace {

// Of each list, so that the whole fits one message.
constexpr std::size_t most_listed = 128;

class JsonWriter {
 public:
  void number(std::string_view key, std::uint64_t value) { member(key) += std::to_string(value); }
  void flag(std::string_view key, bool value) { member(key) += value ? "true" : "false"; }
  void eid(Eid value) { text("eid", hex_of(value)); }
  void text(std::string_view key, std::string_view value) {
    member(key) += '"';
    for (const char c : value) {
      const bool plain = static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
      std::array<char, 7> written{c};
      if (!plain) std::snprintf(written.data(), written.size(), "\\u%04x", c & 0xFF);
      out_ += written.data();
    }
    out_ += '"';
  }
  // With no key, it is an item of a list.
  template <typename Body>
  void object(std::string_view key, Body body) {
    member(key) += '{';
    body();
    out_ += '}';
  }
  // Those of the highest rank.
  template <typename Item, typename Rank, typename Body>
  void list(std::string_view key, std::vector<Item> items, Rank rank, Body body) {
    const auto end = items.begin() + std::min(items.size(), most_listed);
    std::ranges::partial_sort(items, end, std::greater(), rank);
    member(key) += '[';
    std::for_each(items.begin(), end, [&](const Item& item) { object({}, [&] { body(item); }); });
    out_ += ']';
  }
  std::string take() { return std::move(out_); }

 private:
  std::string& member(std::string_view key) {
    if (!out_.empty() && out_.back() != '{' && out_.back() != '[') out_ += ',';
    return key.empty() ? out_ : out_.append("\"").append(key).append("\":");
  }

  std::string out_;
};

// A Jetty, or a receive queue with an id of its own.
struct ListedQueue {
  std::uint32_t id;
  const Jetty* jetty;
  const Inbox* inbox;
};

void write_queues(JsonWriter& json, Device& device) {
  static constexpr std::array states = {"reset", "ready", "suspended", "error"};
  std::vector<ListedQueue> queues;
  std::uint64_t outstanding = 0;
  for (const auto& [id, jetty] : device.jetties()) {
    queues.push_back({id, jetty, device.inboxes().find(id)});
    outstanding += jetty->outstanding();
  }
  for (const auto& [id, inbox] : device.inboxes().all()) {
    if (device.find_jetty(id) == nullptr) queues.push_back({id, nullptr, &inbox});
  }
  json.number("jetty_count", queues.size());
  json.number("outstanding", outstanding);
  const auto rank = [](const ListedQueue& q) {
    return q.jetty != nullptr ? std::tuple(q.jetty->outstanding(), q.jetty->posted(), ~q.id)
                              : std::tuple(0U, std::uint64_t{0}, ~q.id);
  };
  json.list("jetties", std::move(queues), rank, [&](const ListedQueue& queue) {
    const auto& [id, jetty, inbox] = queue;
    const ReceiveQueue* receives = inbox != nullptr ? inbox->receives.get() : nullptr;
    const CompletionQueue* completions =
        jetty != nullptr ? &jetty->completions() : inbox->completions.get();
    json.number("id", id);
    json.text("state", jetty != nullptr ? states.at(static_cast<int>(jetty->state())) : "receives");
    json.number("requests", jetty != nullptr ? jetty->posted() : 0);
    json.number("outstanding", jetty != nullptr ? jetty->outstanding() : 0);
    json.number("depth", jetty != nullptr ? jetty->options().depth : 0);
    json.number("receives", receives != nullptr ? receives->receives.size() : 0);
    json.number("receive_depth", receives != nullptr ? receives->options.depth : 0);
    json.number("completions", completions != nullptr ? completions->size() : 0);
  });
}

void write_peers(JsonWriter& json, Device& device, Instant now) {
  std::vector<const Peer*> peers;
  for (const auto& [serial, peer] : device.endpoint().peers()) peers.push_back(peer.get());
  const auto quiet = [&](const Peer* peer) {
    return std::max(now - peer->quiet_since, Duration{}) / 1ms;
  };
  const auto rank = [&](const Peer* peer) { return std::pair(peer->busy_lanes != 0, quiet(peer)); };
  json.number("peer_count", peers.size());
  json.list("peers", std::move(peers), rank, [&](const Peer* peer) {
    json.eid(peer->eid);
    json.flag("connected", peer->state == Peer::State::open);
    json.flag("awaited", peer->busy_lanes != 0);
    json.number("quiet_ms", quiet(peer));
  });
  json.list("linked", device.driver().linked(), std::identity(), [&](Eid eid) { json.eid(eid); });
  json.list("lost", device.lost_peers(), &Device::LostPeer::at, [&](const Device::LostPeer& lost) {
    json.eid(lost.eid);
    json.number("cause", static_cast<std::uint8_t>(lost.loss));
    json.number("requests", lost.requests);
    json.number("ago_ms", std::max(now - lost.at, Duration{}) / 1ms);
  });
}

}  // namespace

std::string status_of(Device& device, const Origin& origin, Instant now) {
  JsonWriter json;
  json.object({}, [&] {
    json.text("fabric", origin.fabric);
    for (const auto& [key, value] : origin.placement) json.text(key, value);
    json.flag("keyed", origin.keyed);
    json.flag("port_up", device.endpoint().plugged);
    json.object("counters", [&] {
      device.counters().for_each(
          [&](const char* name, std::uint64_t value) { json.number(name, value); });
    });
    write_queues(json, device);
    write_peers(json, device, now);
  });
  return json.take();
}

}  // namespace softub
