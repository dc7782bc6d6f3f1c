#include "protocol/cip/cip.hpp"

#include <algorithm>
#include <utility>

namespace softub {
namespace {

constexpr std::size_t max_contacts = 32768;
// Both ends may begin at once, and packets under the keys before may still be on their way.
constexpr std::size_t associations_kept = 4;
constexpr std::size_t max_awaiting_keys = 1 << 20;

constexpr Duration repeat_gap = 5ms;
// Bounds the exchanges that forged refusals can cause.
constexpr Duration renewal_gap = 50ms;
constexpr Duration attempt_life = 5s;
constexpr Duration cookie_period = 5s;
constexpr Duration sweep_period = 5s;
// An end stops using an idle association before the other forgets it. Both outlast any cookie.
constexpr Duration usable_idle = 120s;
constexpr Duration kept_idle = 150s;

CipHeader read_ciph(ByteView bytes) {
  CipHeader header;
  BitReader reader(bytes);
  header.lay_out(reader);
  return header;
}

}  // namespace

Cip::Cip(SharedKey key, Address own, Carrier& carrier, Counters& counters,
         std::uint64_t (*random)())
    : key_(std::move(key)), own_(own), carrier_(carrier), counters_(counters), random_(random) {
  if (key_) exchange_key_ = key_->derive("exchange");
}

void Cip::randomise(ByteSpan bytes) const {
  for (std::size_t i = 0; i < bytes.size(); i += 8) {
    const std::uint64_t word = random_();
    std::memcpy(&bytes[i], &word, 8);
  }
}

Cip::Contact* Cip::find(Address peer) {
  const auto found = contacts_.find(peer);
  return found != contacts_.end() ? &found->second : nullptr;
}

Cip::Contact& Cip::contact_for(Address peer, Instant now) {
  sweep(now);
  return contacts_[peer];
}

void Cip::sweep(Instant now) {
  if (swept_ && now - *swept_ < sweep_period) return;
  swept_ = now;
  for (auto next = contacts_.begin(); next != contacts_.end();) {
    Contact& contact = next->second;
    std::erase_if(contact.associations,
                  [&](const auto& each) { return now - each->used >= kept_idle; });
    if (contact.attempt && now - contact.attempt->began >= attempt_life) contact.attempt.reset();
    const bool needed = contact.attempt || !contact.associations.empty();
    next = needed ? std::next(next) : contacts_.erase(next);
  }
}

Association* Cip::toward(Address peer, Instant now) {
  if (const Contact* contact = find(peer); contact != nullptr && !contact->associations.empty()) {
    Association& latest = *contact->associations.back();
    if (now - latest.used < usable_idle) {
      latest.used = now;
      return &latest;
    }
  }
  initiate(peer, contact_for(peer, now), now);
  return nullptr;
}

void Cip::hold(Address peer, Bytes frame) {
  Attempt& attempt = contacts_.at(peer).attempt.value();
  if (attempt.held_bytes + frame.size() > max_awaiting_keys) {
    ++counters_.send_errors;
    return;
  }
  attempt.held_bytes += frame.size();
  attempt.held.push_back(std::move(frame));
}

void Cip::initiate(Address peer, Contact& contact, Instant now) {
  if (!contact.attempt || now - contact.attempt->began >= attempt_life) {
    contact.attempt = {.message = {.id = static_cast<std::uint32_t>(random_())}, .began = now};
    randomise(contact.attempt->message.nonce);
  }
  Attempt& attempt = *contact.attempt;
  if (attempt.sent && now - *attempt.sent < repeat_gap) return;
  attempt.sent = now;
  send(peer, attempt.message, now);
}

void Cip::send(Address to, ExchangeMessage message, Instant now) {
  message.tag = message.tag_under(exchange_key_, carrier_.own_at(to, own_), to);
  carrier_.send_exchange(to, message.encode().view(), now);
}

void Cip::refuse(Address to, Loss reason, const Nonce& nonce, Instant now) {
  if (is_about_keys(reason)) ++counters_.key_mismatches;
  ExchangeMessage refusal{.kind = ExchangeMessage::refusal, .reason = reason, .nonce = nonce};
  if (reason == Loss::wrong_key && carrier_.may_be_translated()) refusal.seen = as_ipv4(to);
  carrier_.send_exchange(to, refusal.encode().view(), now);
}

void Cip::demand_key(Address from, Instant now) { refuse(from, Loss::key_required, {}, now); }

std::optional<ByteSpan> Cip::open(Address from, ByteSpan datagram, std::size_t clear,
                                  std::uint32_t channel, Instant now) {
  if (datagram.size() < clear + cip_overhead) {
    counters_.auth_failures += keyed() ? 1 : 0;
    return {};
  }
  const CipHeader header = read_ciph(datagram.subspan(clear));
  if (const Contact* contact = find(from)) {
    for (auto each = contact->associations.rbegin(); each != contact->associations.rend(); ++each) {
      Association& association = **each;
      // Only a new exchange sweeps, so one that is still here may be long past its time.
      if (association.terms.local_id != header.id || now - association.used >= kept_idle) continue;
      const auto opened = association.open(datagram, clear, channel, header);
      if (opened) association.used = now;
      return opened;
    }
  }
  // Its sender may know an earlier process at this address, and would not otherwise find out.
  counters_.auth_failures += keyed() ? 1 : 0;
  Nonce echo;
  std::copy_n(&datagram[clear], echo.size(), echo.begin());
  refuse(from, Loss::unknown_channel, echo, now);
  return {};
}

bool Cip::exchange(Address from, ByteView datagram, Instant now) {
  const auto message = ExchangeMessage::decode(datagram);
  if (!message) return false;
  const bool is_offer =
      message->kind == ExchangeMessage::request || message->kind == ExchangeMessage::proof;
  if (message->kind == ExchangeMessage::refusal) {
    on_refusal(from, *message, now);
  } else if (message->version != ExchangeMessage::current_version) {
    refuse(from, Loss::version, message->nonce, now);
  } else if (!keyed()) {
    refuse(from, Loss::keyless, message->nonce, now);
  } else if (!same_bytes(message->tag,
                         message->tag_under(exchange_key_, from, carrier_.own_at(from, own_)))) {
    ++counters_.auth_failures;
    if (is_offer) refuse(from, Loss::wrong_key, message->nonce, now);
  } else if (is_offer) {
    on_offer(from, *message, now);
  } else {
    on_answer(from, *message, now);
  }
  return true;
}

// Anybody can make one up, so it ends nothing that works, and must echo what this end has sent.
void Cip::on_refusal(Address from, const ExchangeMessage& refusal, Instant now) {
  const Loss reason = refusal.reason;
  if (reason == Loss::translated || reason == Loss::keepalive) {
    carrier_.on_translation(from, refusal, now);
    return;
  }
  Contact* contact = find(from);
  if (reason == Loss::unknown_channel && contact != nullptr && !contact->associations.empty()) {
    const Association& latest = *contact->associations.back();
    if (read_ciph(refusal.nonce).id == latest.terms.remote_id && now - latest.made >= renewal_gap) {
      initiate(from, *contact, now);
    }
    return;
  }
  const bool awaited =
      contact != nullptr && contact->attempt && contact->attempt->message.nonce == refusal.nonce;
  const bool ends_attempt = reason == Loss::wrong_key || reason == Loss::keyless ||
                            reason == Loss::version || reason == Loss::full;
  if (keyed() ? !awaited || !ends_attempt : reason != Loss::key_required) {
    ++counters_.unexpected;
    return;
  }
  if (awaited && carrier_.learn_own(from, refusal.seen, now)) {
    // With a new nonce, so that a second refusal of the old request ends nothing.
    contact->attempt->message = {.id = contact->attempt->message.id};
    randomise(contact->attempt->message.nonce);
    send(from, contact->attempt->message, now);
    return;
  }
  if (awaited) contact->attempt.reset();
  if (is_about_keys(reason)) ++counters_.key_mismatches;
  carrier_.on_refusal(from, reason, now);
}

// It covers the last grant to that address, so that a cookie which has been used is void.
Nonce Cip::cookie(const CookieKey& key, Address from, const ExchangeMessage& offer) {
  const Contact* contact = find(from);
  ExchangeMessage covered{.nonce = offer.nonce, .id = offer.id};
  if (contact != nullptr && contact->last_grant) covered.answer = contact->last_grant->answer;
  Nonce result;
  std::copy_n(covered.tag_under(key.secret, from, own_).begin(), result.size(), result.begin());
  return result;
}

bool Cip::has_good_cookie(Address from, const ExchangeMessage& proof, Instant now) {
  return std::ranges::any_of(cookie_keys_, [&](const CookieKey& key) {
    return key.made && now - *key.made < 2 * cookie_period &&
           same_bytes(proof.answer, cookie(key, from, proof));
  });
}

// Nothing is kept until a proof shows that its sender has the key now.
void Cip::on_offer(Address from, const ExchangeMessage& offer, Instant now) {
  const Contact* known = find(from);
  if (known != nullptr && known->last_grant && known->last_grant->nonce == offer.nonce) {
    ++counters_.replays;
    send(from, *known->last_grant, now);
    return;
  }
  if (offer.kind == ExchangeMessage::request || !has_good_cookie(from, offer, now)) {
    if (offer.kind == ExchangeMessage::proof) ++counters_.replays;
    CookieKey& key = cookie_keys_[0];
    if (!key.made || now - *key.made >= cookie_period) {
      cookie_keys_[1] = key;
      randomise(key.secret.bytes);
      key.made = now;
    }
    const Nonce answer = cookie(key, from, offer);
    send(from, {.kind = ExchangeMessage::challenge, .nonce = offer.nonce, .answer = answer}, now);
    return;
  }
  sweep(now);
  if (contacts_.size() >= max_contacts && !contacts_.contains(from)) {
    refuse(from, Loss::full, offer.nonce, now);
    return;
  }
  ExchangeMessage grant{.kind = ExchangeMessage::grant,
                        .nonce = offer.nonce,
                        .id = static_cast<std::uint32_t>(random_())};
  randomise(grant.answer);
  Contact& contact = contacts_[from];
  contact.last_grant = grant;
  send(from, grant, now);
  associate(from, contact, grant, {.local_id = grant.id, .remote_id = offer.id}, now);
}

void Cip::on_answer(Address from, const ExchangeMessage& answer, Instant now) {
  Contact* contact = find(from);
  // A grant that was held back would send frames that their senders have long given up on.
  if (contact == nullptr || !contact->attempt || contact->attempt->message.nonce != answer.nonce ||
      now - contact->attempt->began >= attempt_life) {
    ++counters_.replays;
    return;
  }
  ExchangeMessage& own = contact->attempt->message;
  if (answer.kind == ExchangeMessage::grant) {
    associate(from, *contact, answer,
              {.initiator = true, .local_id = own.id, .remote_id = answer.id}, now);
    contact->attempt.reset();
  } else if (own.answer == answer.answer) {
    ++counters_.replays;
  } else {
    own.kind = ExchangeMessage::proof;
    own.answer = answer.answer;
    contact->attempt->sent = now;
    send(from, own, now);
  }
}

void Cip::associate(Address peer, Contact& contact, const ExchangeMessage& grant,
                    Association::Terms terms, Instant now) {
  std::ranges::copy(grant.answer, std::ranges::copy(grant.nonce, terms.salt.begin()).out);
  auto& associations = contact.associations;
  if (associations.size() == associations_kept) associations.erase(associations.begin());
  associations.push_back(std::make_unique<Association>(*key_, terms, counters_, now));
  ++counters_.key_exchanges;
  // If both ends began at once, this end's attempt goes on: the other may be sending under it.
  if (!contact.attempt) return;
  contact.attempt->held_bytes = 0;
  for (const Bytes& frame : std::exchange(contact.attempt->held, {})) {
    carrier_.release(*associations.back(), peer, frame.view(), now);
  }
}

}  // namespace softub
