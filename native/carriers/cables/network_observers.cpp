// What a network shows to its trace and its captures.
#include <algorithm>

#include "carriers/cables/network.hpp"
#include "protocol/packet/ip.hpp"

namespace softub {
namespace {

constexpr std::size_t max_hops_traced = 4'000'000;

}  // namespace

void Network::record_trace() {
  trace.emplace();
  observed_ = true;
}

void Network::add_capture(std::shared_ptr<PortCapture> capture) {
  captures_.push_back(std::move(capture));
  observed_ = true;
}

void Network::remove_capture(const PortCapture& capture) {
  std::erase_if(captures_, [&](const auto& each) { return each.get() == &capture; });
  observed_ = trace || !captures_.empty();
}

[[gnu::noinline]] void Network::observe(Wire& wire, const Frame& frame, Duration journey) {
  capture(wire, CaptureFile::outbound, frame);
  if (wire.far == &wire) return;
  if (trace && trace->size() < max_hops_traced) {
    trace->push_back({now_, wire.node->index, frame.size, wire.port, frame.packet.link.vl});
  }
  const auto wants_far_end = [&](const auto& each) {
    return each->wants({wire.far->node->index, wire.far->port});
  };
  if (wire.far == nullptr || std::ranges::none_of(captures_, wants_far_end)) return;
  for (int copy = 0; copy < frame.copies; ++copy) {
    schedule(journey, Event::sighting, *wire.far, pool.copy(frame));
  }
}

void Network::observe_submission(const Node& node, const Frame& frame) {
  const Packet& packet = frame.packet;
  const Address to = packet.transport.mode == Transport::none
                         ? directory.ip.find(IpPacket(packet.payload.view()).destination())
                         : packet.network.destination;
  if (node_cna(to) == node.cna)
    capture(wire(node, node.inner_port()), CaptureFile::outbound, frame);
}

[[gnu::noinline]] void Network::capture(const Wire& wire, CaptureFile::Flags direction,
                                        const Frame& frame) {
  for (const auto& each : captures_)
    each->add({wire.node->index, wire.port}, direction, frame, now_);
}

}  // namespace softub
