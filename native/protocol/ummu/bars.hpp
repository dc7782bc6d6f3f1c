// The devices that a Home has fenced: it refuses their writes and atomics to some of its memory.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "protocol/base/span.hpp"
#include "protocol/packet/packet.hpp"

namespace softub {

struct Bar {
  bool covers(Span span) const {
    return std::ranges::any_of(spans, [&](Span each) { return each.overlaps(span); });
  }
  bool refuses(Span access) const {
    return access.size != 0 && covers(access) &&
           std::ranges::none_of(exempt, [&](Span each) { return each.contains(access); });
  }

  // On a managed fabric, where a packet may name its sender by this alone.
  Address cna = 0;
  std::vector<Span> spans;
  // The words of locks and barriers, which a stale user cannot harm.
  std::vector<Span> exempt;
};

struct Bars {
  // Whether `packet`, which came from `source`, may not change those bytes.
  bool refuse(Eid source, const Packet& packet, Span access) const {
    if (packet.transport.mode == Transport::bypass || packet.link.cfg == Cfg::cna16) {
      return std::ranges::any_of(by_eid, [&](const auto& entry) {
        return entry.second.cna == packet.network.source && entry.second.refuses(access);
      });
    }
    const auto found = by_eid.find(source);
    return found != by_eid.end() && found->second.refuses(access);
  }

  std::map<Eid, Bar> by_eid;
};

}  // namespace softub
