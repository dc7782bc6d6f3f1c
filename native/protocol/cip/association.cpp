#include "protocol/cip/association.hpp"

namespace softub {
namespace {

constexpr std::size_t max_channel_keys = 1024;

Gcm::Iv iv_of(ByteView headers) { return headers.last<gcm_iv_size>(); }

}  // namespace

Association::ChannelKey Association::derive(bool from_initiator, std::uint32_t channel,
                                            std::uint32_t epoch) const {
  std::array<std::byte, 9> context;
  BitWriter writer(context.data());
  whole<1>(writer, from_initiator ? 0 : 1);
  whole<4>(writer, channel);
  whole<4>(writer, epoch);
  return {epoch, Gcm(key_.cipher, key_.derive("packets", terms.salt, context))};
}

Association::Keys::iterator Association::keep(Keys& keys, std::uint32_t channel, ChannelKey key) {
  if (keys.size() >= max_channel_keys && !keys.contains(channel)) keys.clear();
  return keys.insert_or_assign(channel, std::move(key)).first;
}

void Association::seal(ByteSpan datagram, std::size_t clear, std::uint32_t channel,
                       std::uint8_t next, std::initializer_list<ByteView> parts) {
  if (bytes_in_epoch_ >= key_.rekey_bytes) {
    bytes_in_epoch_ = 0;
    epoch_ = (epoch_ + 1) & CipHeader::epoch_mask;
    sending_.clear();
    ++counters_.rekeys;
  }
  bytes_in_epoch_ += datagram.size();
  auto key = sending_.find(channel);
  if (key == sending_.end()) {
    key = keep(sending_, channel, derive(terms.initiator, channel, epoch_));
  }

  BitWriter writer(&datagram[clear]);
  CipHeader{terms.remote_id, next, epoch_, next_sn_++}.lay_out(writer);
  const ByteView headers = datagram.first(clear + CipHeader::size);
  key->second.gcm.seal(iv_of(headers), headers, parts, writer.position());
}

std::optional<ByteSpan> Association::open(ByteSpan datagram, std::size_t clear,
                                          std::uint32_t channel, const CipHeader& header) {
  const auto known = receiving_.find(channel);
  std::optional<ChannelKey> fresh;
  if (known == receiving_.end() || known->second.epoch != header.epoch) {
    fresh = derive(!terms.initiator, channel, header.epoch);
  }
  const ByteView headers = datagram.first(clear + CipHeader::size);
  const ByteSpan sealed = datagram.subspan(headers.size());
  if (!(fresh ? *fresh : known->second).gcm.open(iv_of(headers), headers, sealed)) {
    ++counters_.auth_failures;
    return {};
  }
  if (!window_.admit(header.sn)) {
    ++counters_.replays;
    return {};
  }
  if (fresh) keep(receiving_, channel, std::move(*fresh));
  return sealed.first(sealed.size() - icv_size);
}

}  // namespace softub
