// What an endpoint hands to software under CFG 6, and what software sends in return.
#include <algorithm>

#include "protocol/endpoint.hpp"

namespace softub {
namespace {

constexpr std::uint16_t no_such_target = 0x02;
constexpr std::size_t max_unsent_mail = 65536;
// RNR, with a wait of 2 ms.
constexpr Response mailbox_full{Response::not_ready, 10};

bool is_interrupt(const Packet& packet) {
  return packet.transaction.opcode == Opcode::write && packet.transaction.address == 0 &&
         packet.payload.size == Mailbox::interrupt_size;
}

// It leaves `mail` its addresses and header, which an answer needs.
bool put(Mailbox& box, Mail& mail) {
  if (box.mail.size() >= Mailbox::capacity) return false;
  box.mail.push_back({mail.cna, mail.eid, mail.header, std::move(mail.payload)});
  box.on_arrival();
  return true;
}

// One that is still waiting stands for its repeats too.
bool put_interrupt(Mailbox& box, Mail& mail) {
  const auto same = [&](const Mail& other) {
    return other.header.opcode == Opcode::write &&
           std::ranges::equal(other.payload.view(), mail.payload.view());
  };
  return std::ranges::any_of(box.mail, same) || put(box, mail);
}

}  // namespace

bool Endpoint::take_mail(const Packet& packet, Instant now) {
  TransactionHeader header = packet.transaction;
  const bool is_message = header.opcode == Opcode::management;
  if (is_response(header.opcode) || is_send(header.opcode)) return false;
  const auto found = mailboxes.find(is_message ? header.requester_id : header.token_id);
  Mailbox* box = found != mailboxes.end() ? found->second : nullptr;
  if (!is_message && (box == nullptr || !(box->serves || is_interrupt(packet)))) return false;

  Mail mail{packet.network.source, packet.entity.source, header, Bytes(packet.payload.view())};
  if (is_message) {
    if (!header.is_answer()) box = configuration;
    if (box == nullptr && !header.is_answer()) {
      header.management |= TransactionHeader::management_response | no_such_target;
      send_compact(mail.eid, mail.cna, header, {}, now);
    } else if (box == nullptr || !put(*box, mail)) {
      ++counters.unexpected;
    }
  } else if (box->serves) {
    if (!put(*box, mail)) answer(mail, mailbox_full, {}, now);
  } else if (!header.has_token || header.token_value != box->token_value) {
    ++counters.access_denied;
    answer(mail, aborted, {}, now);
  } else {
    answer(mail, put_interrupt(*box, mail) ? Response{} : mailbox_full, {}, now);
  }
  return true;
}

void Endpoint::answer(const Mail& request, Response response, ByteView data, Instant now) {
  const TransactionHeader& asked = request.header;
  TransactionHeader header;
  header.opcode = asked.opcode == Opcode::read ? Opcode::read_response
                  : is_atomic(asked.opcode)    ? Opcode::atomic_response
                                               : Opcode::taack;
  header.response = response;
  header.tassn = asked.tassn;
  header.requester = asked.requester;
  header.requester_id = asked.requester_id;
  header.offset_kib = asked.offset_kib;
  send_compact(request.eid, request.cna, header, data, now);
}

void Endpoint::send_compact(Eid remote, Address cna, const TransactionHeader& header,
                            ByteView payload, Instant now) {
  const Route route{.port = Route::any_port, .address = cna, .compact = true};
  const std::shared_ptr<Peer> to = peer(remote, Transport::ctp, {route});
  if (to->state == Peer::State::closed) open(*to, now);
  Path& path = *to->paths.front();
  if (path.replies.size() >= max_unsent_mail) return;
  Operation operation;
  operation.header = header;
  operation.snapshot = Bytes(payload);
  operation.size = payload.size();
  path.replies.push_back(std::move(operation));
  wake(path);
}

}  // namespace softub
