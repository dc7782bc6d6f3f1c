#include "bindings/jetty.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include "device/drivers/live_driver.hpp"
#include "protocol/transaction/reductions.hpp"

namespace softub::python {
namespace {

constexpr std::uint32_t max_markers = 1024;

TransactionHeader header_for(const Remote& remote, std::int64_t offset, const Description& d) {
  TransactionHeader header{.opcode = d.opcode, .order = d.order, .has_token = true};
  header.function = d.function & 15;
  header.element = d.function >> 4;
  header.has_function = d.opcode == Opcode::atomic_load || d.opcode == Opcode::atomic_store ||
                        (header.element != 0 && is_write(d.opcode));
  (is_send(d.opcode) ? header.target_id : header.token_id) = remote.id;
  header.token_value = remote.token_value;
  header.address = remote.address + offset;
  header.extra = d.extra;
  header.solicited = d.solicited;
  header.hint = d.hint;
  if (const Remote* other = d.extra_target) {
    other->open_target();
    (has_notify(d.opcode) ? header.notify_token_id : header.target_id) = other->id;
    header.notify_address = other->address + d.extra_offset;
    header.extra_token_value = other->token_value;
  }
  return header;
}

void refuse_overlap(const Remote& remote, std::uint64_t address, const Buffers& local) {
  bool suspect = false;
  local.for_each(0, local.size(), [&](const std::byte* data, std::uint64_t size, std::uint64_t) {
    suspect = suspect || remote.may_hold({data, size});
  });
  if (!suspect) return;
  OverlapCheck check;
  local.for_each(0, local.size(), [&](const std::byte* data, std::uint64_t size, std::uint64_t at) {
    check.add({data, size}, remote.target->eid, address + at);
  });
  check.finish();
}

JettyGroup& group_with_room(Device& device, std::uint32_t id) {
  JettyGroup* group = device.inboxes().find_group(id);
  if (group == nullptr) throw Error(Error::closed, "the Jetty group is closed");
  if (group->members.size() >= max_group_members) {
    throw Error(Error::limit, "the group already has its 32 Jetties; close one first");
  }
  return *group;
}

}  // namespace

JettyHandle::JettyHandle(const DeviceHandle& device, Jetty::Options options,
                         std::shared_ptr<Collector> completions, Reception reception)
    : device_(device.device),
      completions_(completions ? std::move(completions)
                               : std::make_shared<Collector>(device, false)),
      receives_(std::move(reception.queue)) {
  if (receives_) receives_->lock();
  const Guard guard = completions_->lock();
  JettyGroup* group = reception.group ? &group_with_room(*device_, *reception.group) : nullptr;
  options.id = device_->fresh_id();
  if (!options.rnr_timeout) options.rnr_timeout = device_->endpoint().profile.timeout;
  options.user = this;
  options.events = device.events;
  options.unreported = unreported_.get();
  jetty_ = make_fork_safe<Jetty>(*device_, options, completions_->queue());
  if (!completions_->shared()) completions_->queue()->identity.id = id();
  if (!receives_) return;
  device_->inboxes().add(id(),
                         {receives_->attach(id(), reception.token), completions_->queue(), this});
  if (group != nullptr) group->members.push_back(id());
  device_->injector().run_immediate();
}

Guard JettyHandle::lock() const {
  Guard guard = device_->lock();
  if (jetty_->closed()) throw Error(Error::closed, "the Jetty is closed");
  return guard;
}

void JettyHandle::refuse_full() const {
  throw Error(Error::limit,
              "the Jetty already has its depth of " + std::to_string(jetty_->options().depth) +
                  " requests uncollected; poll() or wait() first, or create it deeper" +
                  (unreported_->empty() ? ""
                                        : ". Unsignalled requests count until a later, signalled "
                                          "one is collected"));
}

void JettyHandle::bind(const Remote* peer) {
  const Guard guard = lock();
  if (peer == nullptr) {
    peer_.reset();
  } else {
    peer_ = {peer->open_target()->eid, peer->id};
  }
  Inbox* inbox = device_->inboxes().find(id());
  if (inbox == nullptr) return;
  inbox->partner = peer_ ? std::optional(Partner{peer_->first, peer_->second}) : std::nullopt;
}

void JettyHandle::check_peer(const Remote& remote, const Description& description) const {
  if (!peer_) return;
  const Remote* receiver = is_send(description.opcode) ? &remote
                           : description.opcode == Opcode::write_immediate
                               ? description.extra_target
                               : nullptr;
  if (remote.target->eid != peer_->first ||
      (receiver != nullptr && receiver->id != peer_->second)) {
    throw Error(Error::invalid, "the Jetty is bound to Jetty " + std::to_string(peer_->second) +
                                    ", and reaches only that and the segments of its device");
  }
}

void JettyHandle::post(nb::handle remote_object, Pins&& data, std::int64_t offset, nb::handle wr_id,
                       const Description& description, bool will_wait,
                       std::unique_ptr<StreamOrder> after_streams) {
  const Remote& remote = *nb::inst_ptr<Remote>(remote_object);
  const std::shared_ptr<Target>& target = remote.open_target();
  if (remote.device != device_) {
    throw Error(Error::invalid, "that ticket was imported on another device than this Jetty's");
  }
  check_peer(remote, description);
  const TransactionHeader header = header_for(remote, offset, description);
  const Opcode op = header.opcode;
  Buffers local = data.buffers();
  remote.check_supported(op, header.element != 0, local.front());
  if (op == Opcode::write_add) {
    description.extra_target->check_supported(Opcode::fetch_add, false, nullptr);
  }
  const std::uint64_t length = is_atomic(op)   ? local.size() / 2
                               : is_masked(op) ? local.size() / 9 * 8
                                               : local.size();
  if (header.element != 0 && !Reduction::of(header).fits(length)) {
    throw Error(Error::invalid, "a reduction takes whole elements, and " + std::to_string(length) +
                                    " bytes are not; check the dtype");
  }
  // The Home judges each segment alone, so it would execute those before the one that overruns.
  const bool in_range =
      is_send(op) ||
      (remote.covers(offset, length) &&
       (!has_notify(op) || description.extra_target->covers(description.extra_offset, 8)));
  if (in_range && !is_send(op) && !is_atomic(op) && !is_masked(op)) {
    refuse_overlap(remote, header.address, local);
  }

  Claimed posted(
      new Posted{nb::borrow(wr_id), nb::borrow(remote_object), offset, length, std::move(data)});
  const ByteSpan given(posted->pins.first.data(), posted->pins.first.size());

  Guard guard = lock();
  device_->prepare_for(local.front());
  Work* work = jetty_->prepare(description.is_shortcut);
  if (work == nullptr) refuse_full();
  work->after_streams = std::move(after_streams);
  work->target = target;
  work->header = header;
  work->fence = description.fence;
  work->signalled = description.signalled;
  work->length = length;
  if (is_atomic(op) || is_masked(op)) {
    work->own = Bytes(given);
    local = Buffers(is_atomic(op) ? posted->old_value.data() : given.data(), length);
  }
  const bool is_brief =
      length < long_copy && !local.on_accelerator() && !on_accelerator(header.address);
  work->local = std::move(local);
  if (!in_range) {
    work->status = Status::access_denied;
    ++device_->endpoint().counters.access_denied;
  }
  work->tag = posted_.add(std::move(posted));
  jetty_->post(*work);

  if (will_wait) {
    device_->tasks().schedule(*jetty_);
  } else if (is_brief) {
    jetty_->ring(guard);
  } else {
    guard.unlock();
    const ReleaseGil unlocked;
    Guard again = lock();
    jetty_->ring(again);
  }
}

void JettyHandle::post_data(nb::handle remote, nb::handle data, std::int64_t offset,
                            nb::handle wr_id, const Description& description, bool will_wait) {
  Accelerated accelerated;
  Pins pins = Pins::take(data, description.opcode == Opcode::read, !will_wait, accelerated);
  // Virtual time would race through any wait for a real stream.
  if (accelerated.order &&
      (will_wait || dynamic_cast<LiveDriver*>(&device_->driver()) == nullptr)) {
    accelerated.wait();
  }
  post(remote, std::move(pins), offset, wr_id, description, will_wait, accelerated.mark());
}

Claimed JettyHandle::claim(const Completion& completion, std::vector<Claimed>& unsignalled) {
  if (completion.is_receive) return receives_->release(completion.tag);
  const bool is_marker = completion.tag == 0;
  for (std::uint32_t freed = is_marker ? 0 : 1; freed < completion.slots; ++freed) {
    unsignalled.push_back(posted_.release(unreported_->pop_front()));
  }
  return is_marker ? nullptr : posted_.release(completion.tag);
}

Jetty::State JettyHandle::state() const {
  const Guard guard = lock();
  return jetty_->state();
}

// They take no place in the Jetty's depth, so that does not bound them.
std::uint32_t JettyHandle::markers_waiting() const {
  const CompletionQueue& queue = *completions_->queue();
  std::uint32_t count = 0;
  for (std::uint32_t i = 0; i < queue.size(); ++i) {
    count += queue.peek(i).tag == 0 && queue.peek(i).user == this ? 1 : 0;
  }
  return count;
}

bool JettyHandle::set_state(Jetty::State state) {
  PostedPool forgotten;
  // Cutting requests short waits for their fence.
  const ReleaseGil unlocked(state == Jetty::State::error || state == Jetty::State::reset);
  Guard guard = lock();
  if (state == Jetty::State::ready && markers_waiting() >= max_markers) {
    throw Error(Error::limit, "the Jetty has 1,024 markers uncollected; poll() or wait() first");
  }
  const bool forgets = state == Jetty::State::reset && jetty_->state() != state;
  if (!jetty_->set_state(guard, state)) return false;
  if (forgets && !jetty_->closed()) {
    std::swap(forgotten, posted_);
    *unreported_ = {};
  }
  return true;
}

CompletionList JettyHandle::flush() {
  std::vector<Ended> taken;
  {
    const Guard guard = lock();
    for (Completion unstarted; jetty_->flush({&unstarted, 1}) != 0;) {
      taken.push_back({unstarted, posted_.release(unstarted.tag)});
    }
  }
  return to_python(taken);
}

void JettyHandle::close() {
  std::vector<Claimed> uncollected;
  if (Guard guard = device_->lock_anyway()) {
    const Inbox* inbox = device_->inboxes().find(id());
    if (inbox != nullptr && inbox->user == this) {
      // The receive queue may outlive this Jetty, and gets back the room of what is uncollected.
      const CompletionQueue& queue = *completions_->queue();
      for (std::uint32_t i = 0; i < queue.size(); ++i) {
        const Completion& c = queue.peek(i);
        if (c.is_receive && c.user == this) uncollected.push_back(receives_->release(c.tag));
      }
      device_->inboxes().remove(id());
    }
    // Even if a closing device has begun on it, since a copy may not have ended yet.
    jetty_->close(guard);
  }
  if (!completions_->shared()) completions_->close();
  if (const auto receives = std::exchange(receives_, {})) receives->detach();
  std::exchange(posted_, {});
}

void JettyHandle::fence() {
  if (const Guard guard = device_->lock_anyway(); !guard || !jetty_->needs_fence()) return;
  const ReleaseGil unlocked;
  Guard guard = device_->lock_anyway();
  jetty_->fence(guard);
}

void bind_jetty(nb::module_& m) {
  nb::class_<JettyHandle>(m, "Jetty", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](JettyHandle* self, const DeviceHandle& device, std::uint32_t depth, int mode,
             int transport, bool suspend_on_error, bool injectable,
             std::shared_ptr<Collector> completions, std::shared_ptr<Receives> receives,
             std::uint32_t token, std::optional<std::uint32_t> group, std::uint8_t service_level,
             bool compact, bool retry_for_ever) {
            const Jetty::Options options{
                .depth = depth,
                .mode = static_cast<Mode>(mode),
                .transport = static_cast<Transport>(transport),
                .service_level = service_level,
                .compact = compact,
                .rnr_timeout = retry_for_ever ? std::optional(never) : std::nullopt,
                .suspend_on_error = suspend_on_error,
                .injectable = injectable};
            new (self) JettyHandle(device, options, std::move(completions),
                                   {std::move(receives), token, group});
          },
          "device"_a, "depth"_a, "mode"_a, "transport"_a, "suspend_on_error"_a = false,
          "injectable"_a = true, "completions"_a.none() = nb::none(),
          "receives"_a.none() = nb::none(), "token"_a = 0, "group"_a.none() = nb::none(),
          "service_level"_a = 0, "compact"_a = false, "retry_for_ever"_a = false)
      .def(
          "_post",
          [](JettyHandle& self, nb::pointer_and_handle<Remote> remote, int opcode, nb::handle data,
             std::int64_t offset, nb::handle wr_id, int order, bool fence, bool signalled,
             std::uint8_t function, std::uint64_t extra, const Remote* extra_target,
             std::int64_t extra_offset, bool solicited, std::uint8_t hint) {
            const Description description{static_cast<Opcode>(opcode),
                                          static_cast<Order>(order),
                                          fence,
                                          signalled,
                                          function,
                                          extra,
                                          extra_target,
                                          extra_offset,
                                          solicited,
                                          hint};
            self.post_data(remote.h, data, offset, wr_id, description, false);
          },
          "remote"_a, "opcode"_a, "data"_a.none(), "offset"_a, "wr_id"_a.none(), "order"_a,
          "fence"_a, "signalled"_a, "function"_a = 0, "extra"_a = 0,
          "extra_target"_a.none() = nb::none(), "extra_offset"_a = 0, "solicited"_a = false,
          "hint"_a = 0)
      .def(
          "_call",
          [](JettyHandle& self, nb::pointer_and_handle<Remote> remote, int opcode, nb::handle data,
             std::int64_t offset, std::uint8_t function) -> CompletionObject {
            const Description description{
                .opcode = static_cast<Opcode>(opcode), .order = Order::none, .function = function};
            self.post_data(remote.h, data, offset, nb::none(), description, true);
            return nb::object(self.completions().wait(1, {})[0]);
          },
          "remote"_a, "opcode"_a, "data"_a.none(), "offset"_a, "function"_a)
      .def("_bind", &JettyHandle::bind, "peer"_a.none())
      .def("_set_state", [](JettyHandle& self,
                            int state) { return self.set_state(static_cast<Jetty::State>(state)); })
      .def("_flush", &JettyHandle::flush)
      .def("_close",
           [](JettyHandle& self) {
             self.close();
             self.fence();
           })
      .def_prop_ro("_collector", &JettyHandle::completions)
      .def_prop_ro("_state", [](JettyHandle& self) { return static_cast<int>(self.state()); })
      .def_prop_ro("_id", &JettyHandle::id);
}

}  // namespace softub::python
