#include "bindings/collectives/rings.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <bit>

#include "bindings/completion.hpp"
#include "device/direct/lease.hpp"

namespace softub::python {
namespace {

// The first word of an inbox is 1 while its owner sleeps.
std::atomic_ref<std::uint32_t> bell_of(std::byte* inbox) {
  return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(inbox));
}

void ring_bell(std::byte* inbox) {
  // Either the sleeper sees what was stored before this, or this sees the sleeper.
  if (bell_of(inbox).exchange(0) != 0) syscall(SYS_futex, inbox, FUTEX_WAKE, 1);
}

std::uint64_t word_at(std::byte* place) {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(place)).load();
}

std::uint64_t first_ring_at(std::uint32_t ranks) { return (ranks / 4 + 1) * std::uint64_t{4096}; }

}  // namespace

std::uint64_t Notice::sum() const {
  const auto words = std::bit_cast<std::array<std::uint64_t, sizeof(Notice) / 8>>(*this);
  std::uint64_t mixed = 0;
  for (const std::uint64_t word : std::span(words).first(words.size() - 1)) {
    mixed = (mixed ^ word) * 0x9E37'79B9'7F4A'7C15;
    mixed ^= mixed >> 29;
  }
  return mixed;
}

std::uint64_t Rings::inbox_size(std::uint32_t ranks, std::uint64_t ring, std::uint64_t extra) {
  return first_ring_at(ranks) + (ranks - 1) * ring + extra;
}

std::uint64_t Rings::ring_at(std::uint32_t from, std::uint32_t to) const {
  return first_ring_at(size()) + (from < to ? from : from - 1) * ring_;
}

Rings::Rings(const DeviceHandle& device, const Buffer& inbox, const InboxImports& imports,
             std::uint64_t ring, std::uint64_t extra)
    : device_(device.device),
      memory_(inbox.shared),
      inbox_(inbox.bytes),
      ring_(ring),
      extra_at_(inbox_size(imports.size(), ring, 0)),
      rank_(std::ranges::find(imports, false, &std::optional<Remote>::has_value) - imports.begin()),
      peers_(imports.size()) {
  if (!memory_ || rank_ == size() || ring < 4096 || !std::has_single_bit(ring) ||
      inbox_.size() != extra_at_ + extra) {
    throw nb::value_error("that is no inbox for these ranks");
  }
  for (std::uint32_t ahead = 1; ahead < size(); ++ahead) {
    const std::uint32_t other = others_.emplace_back((rank_ + ahead) % size());
    const Remote& remote = peers_[other].inbox = imports[other].value();
    remote.open_target();
    if (remote.size != inbox_.size()) throw nb::value_error("the ranks' inboxes differ in size");
    has_wire_ = has_wire_ || !remote.lease || !remote.lease->mapped();
  }
  const Guard guard = device_->lock();
  completions_ = make_fork_safe<CompletionQueue>(*device_, size() * 2 * depth);
}

void Rings::close() {
  Guard guard = device_->lock_anyway();
  if (!guard) return;
  for (Neighbour& peer : peers_) {
    if (peer.jetty) peer.jetty->close(guard);
    peer.jetty.reset();
    peer.copy.reset();
    peer.inbox = {};
  }
}

// Null unless a store would both work and follow all that has been sent.
Lease* Rings::direct(const Neighbour& peer) const {
  Lease* lease = peer.inbox.lease.get();
  const bool usable = lease != nullptr && lease->mapped() && peer.posted == peer.completed &&
                      peer.sent == peer.told.written && !device_->injector().active();
  return usable ? lease : nullptr;
}

std::uint64_t Rings::room(std::uint32_t to) const {
  const Neighbour& peer = peers_[to];
  // The copy is kept until it has left, even if the reader has skipped it.
  const std::uint64_t used = peer.told.written - std::min(peer.heard.consumed, peer.sent);
  return peer.fault || used > ring_ ? 0 : ring_ - used;
}

void Rings::put(std::uint32_t to, ByteView data) {
  Neighbour& peer = peers_[to];
  while (!data.empty()) {
    const std::uint64_t at = peer.told.written % ring_;
    const ByteView part = data.first(std::min(data.size(), ring_ - at));
    data = data.subspan(part.size());
    bool stored = false;
    if (Lease* lease = direct(peer)) {
      const std::uint64_t address = peer.inbox.address + ring_at(rank_, to) + at;
      const auto store = [&](bool streams) {
        stored = lease->write(address, part.data(), part.size(), streams) == Lease::Outcome::done;
      };
      stager_.stage(part.size(), store, [] { return monotonic_now().ps; });
    }
    peer.told.written += padded(part.size());
    if (stored) {
      peer.sent = peer.told.written;
      ++direct_requests_;
      direct_bytes_ += part.size();
      continue;
    }
    if (!peer.copy) peer.copy.reset(new std::byte[ring_]);
    std::memcpy(&peer.copy[at], part.data(), part.size());
    std::fill_n(peer.copy.get() + at + part.size(), -part.size() % line, std::byte{});
  }
  announce(to);
}

Notice& Rings::announce(std::uint32_t to, bool awaited) {
  Neighbour& peer = peers_[to];
  peer.has_news = true;
  peer.is_awaited = peer.is_awaited || awaited;
  return peer.told;
}

void Rings::flush() {
  for (const std::uint32_t to : others_) flush(to);
}

void Rings::flush(std::uint32_t to) {
  Neighbour& peer = peers_[to];
  if (!peer.has_news || peer.fault) return;
  peer.told.check = peer.told.sum();
  Lease* lease = direct(peer);
  std::atomic_thread_fence(std::memory_order_release);
  if (lease != nullptr &&
      lease->write(peer.inbox.address + notice_at(rank_), reinterpret_cast<std::byte*>(&peer.told),
                   sizeof(Notice)) == Lease::Outcome::done) {
    ring_bell(lease->find(peer.inbox.address));
  } else if (peer.posted - peer.completed < depth) {
    post_news(to);
  } else {
    return;
  }
  peer.credited = peer.told.consumed;
  peer.has_news = peer.is_awaited = false;
}

void Rings::post_news(std::uint32_t to) {
  Neighbour& peer = peers_[to];
  Guard guard = device_->lock();
  while (peer.sent != peer.told.written) {
    const std::uint64_t at = peer.sent % ring_;
    const std::uint64_t length = std::min(peer.told.written - peer.sent, ring_ - at);
    Work& work = prepare(peer, Opcode::write, ring_at(rank_, to) + at, length);
    work.local = Buffers(&peer.copy[at], length);
    post(peer, work);
    peer.sent += length;
  }
  Work& work = prepare(peer, Opcode::write, notice_at(rank_), sizeof(Notice));
  work.own = Bytes(std::as_bytes(std::span(&peer.told, 1)));
  post(peer, work);
  if (peer.is_awaited) peer.owed = peer.posted;
  peer.jetty->ring(guard);
}

// With the device's lock.
Work& Rings::prepare(Neighbour& peer, Opcode opcode, std::uint64_t offset, std::uint64_t length) {
  if (!peer.jetty) {
    // No notice may follow data that have failed. Flushing stops at `depth`, and the rest is room
    // for the last flush, a claim and a note.
    const Jetty::Options options{
        .id = device_->fresh_id(), .depth = depth + 8, .suspend_on_error = true};
    peer.jetty = make_fork_safe<Jetty>(*device_, options, completions_);
  }
  Work& work = *peer.jetty->prepare();
  work.target = peer.inbox.target;
  work.header = {.opcode = opcode,
                 .order = Order::strong,
                 .has_token = true,
                 .token_id = peer.inbox.id,
                 .token_value = peer.inbox.token_value,
                 .address = peer.inbox.address + offset};
  work.length = length;
  // Only an inbox could change, and nothing is sent again another way.
  work.is_harmless = opcode == Opcode::write;
  work.tag = &peer - peers_.data() + 1;
  return work;
}

void Rings::post(Neighbour& peer, Work& work) {
  ++peer.posted;
  ++in_flight_;
  peer.jetty->post(work);
}

bool Rings::is_delivered(std::uint32_t to) const {
  const Neighbour& peer = peers_[to];
  return !peer.is_awaited && peer.completed >= peer.owed;
}

// With the device's lock.
void Rings::collect() {
  for (Completion done; completions_->take({&done, 1}) != 0;) {
    if (done.tag == 0) continue;
    Neighbour& peer = peers_[done.tag - 1];
    if (peer.fault) continue;
    if (done.status != Status::success) {
      peer.fault = done;
      in_flight_ -= peer.posted - peer.completed;
      continue;
    }
    ++peer.completed;
    --in_flight_;
    // The Jetty may have stored it directly, which no device sees.
    const Lease* lease = peer.inbox.lease.get();
    if (done.opcode == Opcode::write && lease != nullptr && lease->mapped()) {
      ring_bell(lease->find(peer.inbox.address));
    }
  }
  Counters& counters = device_->endpoint().counters;
  counters.requests += std::exchange(direct_requests_, 0);
  counters.bytes_requested += std::exchange(direct_bytes_, 0);
}

Rings::Seen Rings::refresh() {
  Seen seen{.pokes = pokes_};
  const Guard guard = device_->lock();
  collect();
  for (const std::uint32_t from : others_) {
    Notice& heard = peers_[from].heard;
    std::byte* place = inbox_.data() + notice_at(from);
    if (word_at(place + offsetof(Notice, check)) != heard.check) {
      Notice notice;
      std::memcpy(&notice, place, sizeof notice);
      if (notice.check == notice.sum()) heard = notice;
    }
    seen.checks += heard.check;
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  seen.uses_packets = uses_packets();
  return seen;
}

std::uint64_t Rings::available(std::uint32_t from) const {
  const Neighbour& peer = peers_[from];
  return std::min(peer.heard.written - peer.told.consumed, ring_) / line * line;
}

void Rings::copy_out(std::uint32_t from, ByteSpan out) {
  take(from, out.size(), [&](ByteView bytes, std::uint64_t before) {
    std::ranges::copy(bytes, out.data() + before);
  });
}

void Rings::skip_to(std::uint32_t from, std::uint64_t position) {
  Neighbour& peer = peers_[from];
  peer.told.consumed = position / line * line;
  if (peer.told.consumed - peer.credited >= ring_ / 4) announce(from, false);
}

void Rings::claim(std::uint32_t at, std::uint64_t offset, std::uint64_t value) {
  Neighbour& peer = peers_[at];
  if (peer.fault || !peer.inbox.target) return;
  const std::array<std::uint64_t, 2> words{value, 0};
  const ByteView operands = std::as_bytes(std::span(words));
  auto* found = reinterpret_cast<std::byte*>(&peer.found);
  Lease* lease = direct(peer);
  if (lease == nullptr ||
      lease->atomic(Opcode::compare_swap, {}, peer.inbox.address + extra_at_ + offset, 8,
                    operands.data(), found) != Lease::Outcome::done) {
    Guard guard = device_->lock();
    Work& work = prepare(peer, Opcode::compare_swap, extra_at_ + offset, 8);
    work.own = Bytes(operands);
    work.local = Buffers(found, 8);
    post(peer, work);
    peer.jetty->ring(guard);
  }
  peer.claim_ends = peer.posted;
}

std::optional<std::uint64_t> Rings::claimed(std::uint32_t at) {
  Neighbour& peer = peers_[at];
  if (!peer.claim_ends || peer.completed < *peer.claim_ends) return {};
  peer.claim_ends.reset();
  return peer.found;
}

void Rings::leave_note(std::uint64_t kind, ByteView text) {
  for (const std::uint32_t to : others_) {
    Neighbour& peer = peers_[to];
    if (peer.fault || peer.told.ended != 0 || text.empty()) continue;
    Guard guard = device_->lock();
    Work& work = prepare(peer, Opcode::write, note_at(rank_), std::min(text.size(), max_note));
    work.own = Bytes(text.first(work.length));
    post(peer, work);
    announce(to).ended = kind;
    peer.jetty->ring(guard);
  }
}

std::string Rings::note(std::uint32_t from) const {
  const auto* text = reinterpret_cast<const char*>(inbox_.data() + note_at(from));
  return {text, strnlen(text, max_note)};
}

// A read needs nothing of the peer's program, so it succeeds however long that computes.
void Rings::probe(std::uint32_t other) {
  Neighbour& peer = peers_[other];
  if (peer.fault || peer.posted != peer.completed) return;
  Guard guard = device_->lock();
  Work& work = prepare(peer, Opcode::read, line, 1);
  work.local = Buffers(&peer.probed, 1);
  post(peer, work);
  peer.jetty->ring(guard);
}

bool Rings::has_changed(const Seen& seen, bool locked) const {
  std::uint64_t checks = 0;
  for (const std::uint32_t from : others_) {
    checks += word_at(inbox_.data() + notice_at(from) + offsetof(Notice, check));
  }
  return checks != seen.checks || pokes_ != seen.pokes || (locked && completions_->size() != 0);
}

Duration Rings::await(const Seen& seen, Duration longest) {
  constexpr Duration pause = 1s;
  const Instant start = monotonic_now();
  if (!was_idle_ || awaited_.checks != seen.checks) idle_since_ = start;
  awaited_ = seen;
  Guard spinning(spinner_mutex_);
  for (Instant now = start; now - start < longest; now = monotonic_now()) {
    if (seen.uses_packets) {
      Guard guard = device_->lock();
      device_->driver().poll(guard);
      if (has_changed(seen, true)) break;
    } else if (has_changed(seen, false)) {
      break;
    }
    if (!spinner_.may_spin(now - idle_since_, true)) {
      sleep(seen, longest - (now - start));
      break;
    }
    spinner_.relax(spinning, now, now - idle_since_);
  }
  const Duration passed = monotonic_now() - start;
  was_idle_ = passed >= longest;
  return passed < pause ? passed : tick;
}

// A rank on the direct path rings the bell itself. For packets, the device does, through advance().
void Rings::sleep(const Seen& seen, Duration longest) {
  Guard guard = device_->lock();
  bell_of(inbox_.data()).store(1);
  if (!has_changed(seen, true)) {
    device_->tasks().watch(*this);
    if (attends_) device_->driver().attend(false);
    if (seen.uses_packets) device_->driver().hand_over();
    guard.unlock();
    const timespec span{0, std::chrono::ceil<std::chrono::nanoseconds>(longest).count()};
    syscall(SYS_futex, inbox_.data(), FUTEX_WAIT, 1, &span);
    guard.lock();
    if (attends_) device_->driver().attend(true);
    device_->tasks().unwatch(*this);
  }
  bell_of(inbox_.data()).store(0);
}

void Rings::advance(Guard& /*guard*/) {
  if (has_changed(awaited_, true)) ring_bell(inbox_.data());
}

void Rings::attend(bool attends) {
  if (std::exchange(attends_, attends) == attends) return;
  const Guard guard = device_->lock_anyway();
  device_->driver().attend(attends);
}

void Rings::poke() {
  ++pokes_;
  ring_bell(inbox_.data());
}

ErrorObject error_of(const Completion& fault, nb::handle import) {
  return nb::object(to_python(fault, {.remote = nb::borrow(import)}).attr("error"));
}

}  // namespace softub::python
