#pragma once

#include "protocol/transport/receiver.hpp"
#include "protocol/transport/sender.hpp"

namespace softub {

// One end of a transport channel. CTP, UTP and TP bypass use it too, with no acks and no resends.
class Channel {
 public:
  Channel(const Terms& agreed, const Profile& profile, Counters& counters, ChannelUser& user,
          std::shared_ptr<ByteStream> own_stream = nullptr)
      : terms(agreed),
        stream(std::move(own_stream)),
        congestion(make_congestion_control(terms, counters)),
        sender(terms, profile, counters, user, congestion.get(), stream.get()),
        receiver(terms, profile, counters, user),
        user_(user) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  void receive(const Packet& packet, Instant now) {
    const bool reliable = terms.mode == Transport::rtp;
    if (!packet.transport.carries_data()) {
      if (congestion && packet.transport.has_feedback()) {
        congestion->on_feedback(packet.transport, sender.round_trip(), now);
      }
      if (reliable && packet.transport.opcode != TpOpcode::cnp) sender.on_response(packet, now);
      return;
    }
    if (stream) stream->heard = packet.network.streamed != 0;
    if (!reliable) user_.accept(packet, false, now);
    const bool fresh = !reliable || receiver.on_data(packet, now);
    if (congestion && fresh && congestion->on_data(packet, Sender::cost_of(packet), now)) {
      receiver.ack_now();
    }
  }

  // Fills in the transport header and all above it. Responses go before data.
  bool pull(Instant now, Packet& packet) {
    if (!pull_response(packet) && !sender.pull(now, packet)) return false;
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
  const std::shared_ptr<ByteStream> stream;
  const std::unique_ptr<CongestionControl> congestion;
  Sender sender;
  Receiver receiver;

 private:
  bool pull_response(Packet& packet) {
    if (stream && stream->heard) {
      if (stream->full || !receiver.pull(packet)) return false;
      packet.network.streamed = 1;
      return true;
    }
    if (!congestion) return receiver.pull(packet);
    TransportHeader& header = packet.transport;
    if (const auto cnp = congestion->notification()) {
      header.opcode = TpOpcode::cnp;
      header.congestion = *cnp;
      return true;
    }
    if (!receiver.pull(packet)) return false;
    if (const auto report = congestion->report()) {
      header.opcode = header.has_bitmap() ? TpOpcode::sack_cc : TpOpcode::ack_cc;
      header.congestion = *report;
    }
    return true;
  }

  ChannelUser& user_;
};

}  // namespace softub
