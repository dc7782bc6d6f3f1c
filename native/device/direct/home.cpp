#include "device/direct/home.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

#include "device/direct/dma.hpp"
#include "os/ptracer.hpp"

namespace softub {
namespace {

constexpr Duration longest_exit = 3s;

// Empty if the memory cannot be exported. Its users then send packets.
Fd export_of(const Segments::Grant& grant) {
  const ByteView memory(reinterpret_cast<const std::byte*>(grant.base), grant.size);
  try {
    Accelerator& owner = accelerator_at(memory.data());
    const auto exported = owner.export_memory(memory);
    if (!exported) return {};
    SharedMemory record("softub-export", sizeof(ExportedMemory::Record));
    new (record.mapping.data())
        ExportedMemory::Record{owner.uuid(), *exported, grant.may_be_viewed};
    return std::move(record.file);
  } catch (const std::runtime_error&) {
    return {};
  }
}

}  // namespace

struct DirectHome::HomeLink final : DirectLink {
  HomeLink(DirectHome& owner, Fd connected, Address number)
      : DirectLink(std::move(connected), number), home(owner) {}

  bool on_message(const LinkMessage& message, Fd fd) override {
    if (!reader) return home.greet(*this, message, fd);
    return message.kind == LinkMessage::attach && home.attach(*this, message);
  }

  // One that is unread does as well. More would fill the socket of a user that is stopped, and
  // leave no room for answers.
  void recall() {
    int unread = 0;
    if (last_sent == LinkMessage::recall) ioctl(socket.get(), SIOCOUTQ, &unread);
    if (unread == 0) send({.kind = LinkMessage::recall});
  }

  // A user closes its socket only when it has stopped copying, or by dying.
  void on_close() override {
    home.note_orphans(*this);
    while (!leases.empty()) home.forget(*this, leases.begin()->first);
    home.users_.erase({user, this});
  }

  DirectHome& home;
  Eid user;
  // The request behind each slot's lease, with the range that was granted.
  std::unordered_map<std::uint32_t, LinkMessage> leases;
};

DirectHome::DirectHome(Device& device, LinkSet& links, bool willing, bool permits_ptrace,
                       std::uint64_t key_id)
    : device_(device),
      links_(links),
      willing_(willing),
      permits_ptrace_(permits_ptrace),
      key_id_(key_id),
      listener_(open_unix_socket()),
      beacon_("softub-beacon", sizeof(Beacon)),
      nonce_(secure_random()) {
  const AbstractName name = link_name(device.endpoint().eid);
  checked(bind(listener_.get(), name.get(), name.size), "binding a Unix socket");
  checked(listen(listener_.get(), SOMAXCONN), "listening on a Unix socket");
  links_.watch_listener(listener_, true);

  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&beacon().mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

void DirectHome::light_beacon() { pthread_mutex_lock(&beacon().mutex); }
void DirectHome::dim_beacon() { pthread_mutex_unlock(&beacon().mutex); }

void DirectHome::accept(Instant now) {
  for (int i = 0; i < 64; ++i) {
    Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket && errno == EAGAIN) return;
    try {
      checked(socket.get(), "accepting a link");
      if (!same_user_peer(socket)) continue;
      if (links_.full()) {
        send_message(socket, {.kind = LinkMessage::refusal}, -1);
        continue;
      }
      links_.add(std::make_shared<HomeLink>(*this, std::move(socket), links_.next_id()));
    } catch (const std::system_error&) {
      // Out of descriptors or memory. The listener stays readable, so look away for a while.
      links_.watch_listener(listener_, false);
      resume_accepting_ = now + 50ms;
      return;
    }
  }
}

void DirectHome::forget_exited() {
  std::erase_if(orphans_, [](const Orphan& orphan) {
    pollfd exited{orphan.process->get(), POLLIN, 0};
    return orphan.until <= monotonic_now() || poll(&exited, 1, 0) != 0;
  });
}

void DirectHome::tick(Instant now) {
  forget_exited();
  if (!is_due(resume_accepting_, now)) return;
  resume_accepting_.reset();
  links_.watch_listener(listener_, true);
}

bool DirectHome::greet(HomeLink& link, const LinkMessage& hello, const Fd& memory) {
  if (willing_ && hello.version == link_version && hello.kind == LinkMessage::hello &&
      hello.nonce == key_id_) {
    try {
      link.map(Mapping(memory, sizeof(LinkMemory), true), true);
      link.user = {hello.address, hello.size};
      users_.emplace(link.user, &link);
      const int guard = links_.stall_guard().file().get();
      if (hello.slot == 1 && !link.send({.kind = LinkMessage::stall_guard}, guard)) return false;
      const auto address = reinterpret_cast<std::uintptr_t>(&nonce_);
      return link.send({.kind = LinkMessage::welcome, .address = address, .nonce = nonce_},
                       beacon_.file.get());
    } catch (const std::system_error&) {
      ++device_.endpoint().counters.unexpected;
    }
  }
  link.send({.kind = LinkMessage::refusal});
  return false;
}

bool DirectHome::attach(HomeLink& link, const LinkMessage& request) {
  if (request.slot >= LinkMemory::lease_slots) return false;
  // A user reuses a slot only when it has finished with the lease that was there.
  forget(link, request.slot);
  LinkMessage reply{.kind = LinkMessage::attached, .slot = request.slot};
  const auto grant =
      device_.segments().find(request.token_id, request.token_value, request.address);
  if (!grant || (on_accelerator(grant->base) && request.rights == 0)) return link.send(reply);

  LinkMessage& lease = link.leases[request.slot] = request;
  lease.address = grant->base;
  lease.size = grant->size;
  granted_.emplace(request.token_id, &link, request.slot);
  const std::map<Eid, Bar>& bars = device_.endpoint().bars.by_eid;
  const auto bar = bars.find(link.user);
  const bool barred = bar != bars.end() && bar->second.covers({grant->base, grant->size});
  const bool diverted = device_.coherence().is_cached({grant->base, grant->size});
  link.memory().leases[request.slot].store((barred ? LinkMemory::barred : 0) |
                                           (diverted ? LinkMemory::diverted : 0));
  reply.rights = grant->rights;
  reply.address = grant->base;
  reply.size = grant->size;
  if (on_accelerator(grant->base) && link.send(reply, export_of(*grant).get())) return true;
  if (grant->shared) {
    reply.file_offset =
        grant->base - reinterpret_cast<std::uintptr_t>(grant->shared->mapping.data());
    if ((grant->rights & may_atomic) != 0 && link.user != Eid{}) {
      const Mapping& all = grant->shared->mapping;
      atomic_gate::add_lease({all.data(), all.size()}, link.memory().leases[request.slot]);
    }
    const bool writes = (grant->rights & (may_write | may_atomic)) != 0;
    const Fd read_only = writes ? Fd() : grant->shared->read_only();
    if (link.send(reply, writes ? grant->shared->file.get() : read_only.get())) return true;
  } else if (request.nonce == 1 && permits_ptrace_ && !on_accelerator(grant->base)) {
    // Only now, for a user that has shown a ticket which it could not otherwise use directly.
    reply.nonce = permit_ptracer(same_user_peer(link.socket).value_or(0)) ? 1 : 0;
  }
  return link.send(reply);
}

// A killed process's GPU goes on with its copies until the driver's descriptors are closed, which
// may be after the socket. That is over once the process has exited. After exec() it never does.
void DirectHome::note_orphans(HomeLink& link) {
  std::shared_ptr<Fd> process;
  for (const auto& [slot, lease] : link.leases) {
    if ((link.memory().leases[slot].load() & LinkMemory::in_use) == 0) continue;
    if (!process) {
      const pid_t pid = same_user_peer(link.socket).value_or(0);
      process = std::make_shared<Fd>(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
    }
    if (*process) orphans_.push_back({lease.token_id, process, monotonic_now() + longest_exit});
  }
}

void DirectHome::forget(HomeLink& link, std::uint32_t slot) {
  const auto lease = link.leases.extract(slot);
  if (!lease) return;
  atomic_gate::remove_lease(link.memory().leases[slot]);
  link.memory().leases[slot].fetch_or(LinkMemory::ended);
  granted_.erase({lease.mapped().token_id, &link, slot});
  ending_.erase({lease.mapped().token_id, &link, slot});
}

void DirectHome::recheck(std::uint32_t token_id) {
  auto next = granted_.lower_bound({token_id, nullptr, 0});
  while (next != granted_.end() && std::get<0>(*next) == token_id) {
    const Key key = *next++;
    const auto& [id, link, slot] = key;
    const LinkMessage& request = link->leases.at(slot);
    if (device_.segments().find(id, request.token_value, request.address)) continue;
    granted_.erase(key);
    const std::uint32_t copies = link->memory().leases[slot].fetch_or(LinkMemory::ended);
    if ((copies & LinkMemory::in_use) != 0) ending_.insert(key);
    link->recall();
  }
}

bool DirectHome::apply(Eid user, const Bar& bar) {
  bool is_idle = true;
  for (auto next = users_.lower_bound({user, nullptr}); next != users_.end() && next->first == user;
       ++next) {
    HomeLink& link = *next->second;
    for (const auto& [slot, lease] : link.leases) {
      std::atomic<std::uint32_t>& word = link.memory().leases[slot];
      if (!bar.covers({lease.address, lease.size})) {
        word.fetch_and(~LinkMemory::barred);
      } else if ((word.fetch_or(LinkMemory::barred) & LinkMemory::in_use) != 0) {
        is_idle = false;
      }
    }
  }
  return is_idle;
}

bool DirectHome::divert(Span span) {
  bool is_idle = true;
  for (const auto& [user, link] : users_) {
    for (const auto& [slot, lease] : link->leases) {
      const Span leased{lease.address, lease.size};
      if (!leased.overlaps(span)) continue;
      std::atomic<std::uint32_t>& word = link->memory().leases[slot];
      if (!device_.coherence().is_cached(leased)) {
        word.fetch_and(~LinkMemory::diverted);
        continue;
      }
      const std::uint32_t before = word.fetch_or(LinkMemory::diverted);
      if ((before & LinkMemory::in_use) == 0) continue;
      is_idle = false;
      if ((before & LinkMemory::diverted) == 0) link->recall();
    }
  }
  return is_idle;
}

bool DirectHome::busy(std::optional<std::uint32_t> token_id) {
  std::erase_if(ending_, [](const Key& key) {
    return (std::get<1>(key)->memory().leases[std::get<2>(key)].load() & LinkMemory::in_use) == 0;
  });
  forget_exited();
  if (!token_id) return !ending_.empty() || !orphans_.empty();
  if (std::ranges::find(orphans_, *token_id, &Orphan::token_id) != orphans_.end()) return true;
  const auto first = ending_.lower_bound({*token_id, nullptr, 0});
  return first != ending_.end() && std::get<0>(*first) == *token_id;
}

}  // namespace softub
