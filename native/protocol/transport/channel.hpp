#pragma once

#include "protocol/transport/receiver.hpp"
#include "protocol/transport/sender.hpp"

namespace softub {

// One end of a transport channel. CTP and UTP use it too, with no acks and no resends.
class Channel {
 public:
  Channel(const Terms& agreed, const Profile& profile, Counters& counters, ChannelUser& user)
      : terms(agreed),
        sender(terms, profile, counters, user),
        receiver(terms, profile, counters, user),
        user_(user) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  void receive(const Packet& packet, Instant now) {
    if (terms.mode != Transport::rtp) {
      user_.accept(packet, false, now);
    } else if (packet.transport.carries_data()) {
      receiver.on_data(packet, now);
    } else if (packet.transport.opcode != TpOpcode::cnp) {
      sender.on_response(packet, now);
    }
  }

  // Fills in the transport header and all above it. Responses go before data.
  bool pull(Instant now, Packet& packet) {
    if (!receiver.pull(packet) && !sender.pull(now, packet)) return false;
    packet.transport.mode = terms.mode;
    packet.transport.source_tpn = terms.local_tpn;
    packet.transport.destination_tpn = terms.remote_tpn;
    return true;
  }

  void tick(Instant now) {
    sender.tick(now);
    receiver.tick(now);
  }
  Deadline deadline() const { return earliest(sender.deadline(), receiver.deadline()); }

  const Terms terms;
  Sender sender;
  Receiver receiver;

 private:
  ChannelUser& user_;
};

}  // namespace softub
