#include "device/device.hpp"

#include <cstdio>

#include "device/config/text.hpp"
#include "device/memory/overlap.hpp"
#include "device/queues/service_jetty.hpp"
#include "device/store/shard.hpp"

namespace softub {

Device::Device(Eid eid, const Profile& profile, const Tunables& own_tunables, std::uint64_t seed,
               const DriverFactory& make_driver)
    : tunables(own_tunables),
      endpoint_(eid, profile, *this, seed),
      segments_(*this, Random(~seed).next()) {
  const Guard guard(mutex_);
  driver_ = make_driver(*this);
  list_device(eid);
}

// NOLINTNEXTLINE(bugprone-exception-escape): a Peer is always shared, so shared_from_this() holds.
Device::~Device() { close(); }

Guard Device::lock() {
  Guard guard = lock_anyway();
  check_open();
  return guard;
}

void Device::check_open() const {
  if (inherited()) {
    throw Error(Error::inherited,
                "this handle was inherited through fork() and belongs to the parent process; open "
                "a new device in the child and import tickets there");
  }
  if (closed_) throw Error(Error::closed, "the device is closed");
}

bool Device::close() {
  if (inherited()) return true;
  const std::lock_guard one_at_a_time(close_mutex_);
  Guard guard = lock_anyway();
  if (closed_) return memory_released_;
  // While its Jetties still work, so that stores made before this arrive.
  coherence_.dismiss_all();
  const auto written_back = [&] { return !coherence_.is_busy({}); };
  const Duration timeout = std::min(endpoint_.profile.timeout, longest_close);
  driver_->wait(guard, written_back, driver_->now() + timeout);
  if (!sessions_.empty()) driver_->poll(guard);
  sessions_.close_all(guard);
  closed_ = true;
  unlist_device(endpoint_.eid);
  driver_->notify();
  for (const auto& [id, jetty] : jetties_) jetty->completions().fire();
  while (!jetties_.empty()) {
    // Its owner may drop it while it has let go of the lock.
    Jetty& jetty = *jetties_.begin()->second;
    const auto kept = jetty.weak_from_this().lock();
    jetty.close(guard);
  }
  Fence fence;
  for (const auto& [serial, peer] : endpoint_.peers()) fence.add(*peer);
  wait(guard, fence);
  spare_jetties_.clear();
  inboxes_.clear();

  // A peer whose request has executed should hear so, even if the first answer was lost.
  const auto answered = [&] { return !endpoint_.owes_replies(); };
  driver_->wait(guard, answered, driver_->now() + std::min<Duration>(timeout, 200ms));
  segments_.clear();
  memory_released_ = segments_.wait_until_unused(guard, {}, driver_->now() + timeout);
  endpoint_.close_all(driver_->now());
  driver_->stop(guard);
  staging_.wait_for_loads();
  endpoint_.staging = nullptr;
  staging_ = {};
  return memory_released_;
}

void Device::prepare_staging(const std::byte* memory) {
  staging_.prepare(memory);
  endpoint_.staging = &staging_;
}

Counters Device::counters() const {
  Counters all = endpoint_.counters;
  all.requests += direct_.requests.load(std::memory_order_relaxed);
  all.bytes_requested += direct_.bytes.load(std::memory_order_relaxed);
  return all;
}

bool Device::wait(Guard& guard, const std::function<bool()>& done, Instant deadline) {
  const bool finished = driver_->wait(guard, [&] { return closed_ || done(); }, deadline);
  check_open();
  return finished;
}

void Device::wait(Guard& guard, const Fence& fence) {
  const Deadline deadline = fence.deadline();
  if (!deadline) return;
  ++fencing_;
  driver_->wait(guard, [&] { return fence.is_acknowledged(); }, *deadline);
  --fencing_;
}

// Some programs index tables by id, so ids stay below 65,536 for as long as one there is free.
std::uint32_t Device::fresh_id() {
  const auto is_free = [&](std::uint32_t id) {
    return !jetties_.contains(id) && !inboxes_.contains(id);
  };
  const auto next_free = [&](std::uint32_t& last, std::uint32_t first, std::uint32_t limit) {
    for (std::uint32_t tried = first; tried < limit; ++tried) {
      last = last + 1 < limit ? std::max(last + 1, first) : first;
      if (is_free(last)) return true;
    }
    return false;
  };
  if (!low_ids_taken_ && next_free(last_id_, first_assigned_id, max_queues)) return last_id_;
  low_ids_taken_ = true;
  if (next_free(last_high_id_, max_queues, id_limit)) return last_high_id_;
  throw Error(Error::limit,
              "the device already has 1,047,552 Jetties, receive queues and groups; close some");
}

void Device::add_jetty(std::uint32_t id, Jetty& jetty) {
  if (jetties_.size() >= max_queues) {
    throw Error(Error::limit, "the device already has 65,536 Jetties; close some");
  }
  if (!jetties_.emplace(id, &jetty).second) {
    throw Error(Error::in_use, "Jetty id " + std::to_string(id) + " is in use");
  }
}

void Device::remove_jetty(Jetty& jetty) {
  jetties_.erase(jetty.id());
  note_free_id(jetty.id());
  tasks_.cancel(jetty);
}

Jetty* Device::find_jetty(std::uint32_t id) {
  const auto found = jetties_.find(id);
  return found != jetties_.end() ? found->second : nullptr;
}

void Device::withdraw(Guard& guard, ByteSpan memory) {
  inboxes_.withdraw(memory);
  // By id, since a Jetty may let go of the lock and others may come and go meanwhile.
  for (auto next = jetties_.begin(); next != jetties_.end();) {
    const std::uint32_t id = next->first;
    const auto kept = next->second->weak_from_this().lock();
    next->second->withdraw(guard, memory);
    next = jetties_.upper_bound(id);
  }
}

void Device::subscribe(const std::shared_ptr<AsyncEvents>& events) {
  std::erase_if(subscribers_, [](const auto& subscriber) { return subscriber.expired(); });
  subscribers_.push_back(events);
  injector_.run_immediate();
}

bool Device::raise(EventType type) {
  if (type == EventType::port_down || type == EventType::port_active) {
    endpoint_.plugged = type == EventType::port_active;
    segments_.recheck_all();
  }
  bool heard = false;
  for (const auto& subscriber : subscribers_) {
    const Identity listener{.events = subscriber.lock()};
    listener.raise(type);
    heard = heard || listener.events != nullptr;
  }
  return heard;
}

void Device::publish(const std::string& label, const std::string& text) {
  constexpr std::size_t max_published = 65536;
  if (text.empty()) {
    published_.erase(label);
    return;
  }
  if (published_.size() >= max_published && !published_.contains(label)) {
    throw Error(Error::limit, "the device already publishes 65,536 tickets; take some back");
  }
  const auto answer = [this](Eid asker, ByteSpan buffer, std::size_t length) -> std::size_t {
    char* chars = reinterpret_cast<char*>(buffer.data());
    const auto found = published_.find(std::string_view(chars, length));
    if (found == published_.end()) return 0;
    // The answer goes to the EID that the question claims, which need not be its sender's. Where
    // owners are unknown, the question has come on the direct path.
    const Owner owner = driver_->owner_of(asker);
    const bool may_have = owner == Owner::this_user || owner == Owner::unknown;
    return may_have ? found->second.copy(chars, buffer.size()) : 0;
  };
  if (!ticket_desk_)
    ticket_desk_ = std::make_unique<ServiceJetty>(*this, ServiceJetty::tickets, answer);
  published_[label] = text;
}

void Device::note_loss(Eid peer, Loss loss) {
  constexpr std::size_t max_lost_peers = 32;
  const auto known = std::ranges::find(lost_peers_, peer, &LostPeer::eid);
  const std::uint64_t before = known != lost_peers_.end() ? known->requests : 0;
  if (before != 0) lost_peers_.erase(known);
  if (lost_peers_.size() == max_lost_peers) lost_peers_.erase(lost_peers_.begin());
  lost_peers_.push_back({peer, loss, driver_->now(), before + 1});
}

// With minutes of grace, a wrong address or a firewall would otherwise look like a hang.
void Device::on_silence(Eid peer, Duration length) {
  if (length < silence_notice_after) return;
  const Instant now = driver_->now();
  if (next_notice_ && now < *next_notice_) return;
  next_notice_ = now + 1min;
  std::fprintf(stderr,
               "softub: %s has not answered for %.0f s; it is given up after %g s "
               "(SOFTUB_TIMEOUT). Check that it is running and that packets reach it\n",
               name_of(peer).c_str(), std::chrono::duration<double>(length).count(),
               std::chrono::duration<double>(endpoint_.profile.timeout).count());
}

void Device::on_complete(Request& request) {
  Work& work = static_cast<Work&>(request);
  work.jetty->finish(work);
}

Response Device::take_receive(const TransactionHeader& header, std::optional<std::uint32_t> token,
                              const Arrival& arrival, Receive& receive) {
  if (header.target_id == Sessions::target_id && token && sessions_.has(arrival.source, *token)) {
    return sessions_.take_receive(arrival.source, *token, receive);
  }
  if (header.target_id == ServiceJetty::ping && !ping_ && !closed_ &&
      jetties_.size() < max_queues) {
    ping_ = std::make_unique<ServiceJetty>(
        *this, ServiceJetty::ping, [](Eid, ByteSpan, std::size_t length) { return length; });
  }
  return inboxes_.take_receive(header, token, arrival, receive);
}

bool Device::on_receive(Receive& receive, const Arrival& arrival) {
  if (receive.inbox == Sessions::inbox) return sessions_.on_receive(receive, arrival);
  inboxes_.on_receive(receive, arrival);
  return true;
}

void Device::return_receive(Receive& receive) {
  if (receive.inbox == Sessions::inbox) return sessions_.return_receive(receive);
  inboxes_.return_receive(receive);
}

Response Device::answer(Eid source, const TransactionHeader& header, ByteView operands,
                        Bytes& result) {
  if (header.length != question_width) return serve_shard(header, operands, result);
  CoherenceQuestion question;
  if (operands.size() != sizeof question) return unsupported;
  std::memcpy(&question, operands.data(), sizeof question);
  return question.request >= CoherenceQuestion::join
             ? coherence_.answer(source, header, question, result)
             : holds_.answer(source, header, operands, result);
}

// The shard is all that the ticket covers.
Response Device::serve_shard(const TransactionHeader& header, ByteView message, Bytes& answer) {
  const auto grant = segments_.find(header.token_id, header.token_value, header.address);
  if (!grant || grant->rights != all_rights) return aborted;
  if (!grant->shared || message.size() != header.length) return unsupported;
  const Eid home = endpoint_.eid;
  const store::Asker asker{home.high ^ home.low, driver_->now(), header.token_id,
                           header.token_value, [&](std::uint32_t id, std::uint32_t value) {
                             return segments_.accepts(id, value, header.address) ||
                                    driver_->leases_busy(id);
                           }};
  Bytes filled(message.size());
  const ByteSpan shard(reinterpret_cast<std::byte*>(grant->base), grant->size);
  if (!store::serve(shard, asker, message, filled.span())) return unsupported;
  answer = std::move(filled);
  return {};
}

std::string name_of(Eid peer) {
  return is_flat(peer) ? address_text(flat_address(peer)) : hex_of(peer);
}

}  // namespace softub
