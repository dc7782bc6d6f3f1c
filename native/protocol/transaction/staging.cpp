#include "protocol/transaction/staging.hpp"

#include "protocol/transaction/execution.hpp"

namespace softub {
namespace {

// In the position of a batch's first load, until it is used. That is when the next batch starts.
constexpr std::uint64_t leads_batch = 1;
// What a load counts toward its batch at least, which bounds their number.
constexpr std::uint32_t least_load = 2048;

bool take_lead(std::uint64_t& position) {
  return (std::exchange(position, position & ~leads_batch) & leads_batch) != 0;
}

std::uint32_t unit_size(const Request& request, std::uint64_t index) {
  return std::min<std::uint64_t>(Staging::unit, request.length - index * Staging::unit);
}

// A fence may be there because an earlier read is still filling its buffer.
bool may_load_with(const Request& request, const Request& first) {
  const Opcode op = request.header.opcode;
  return (is_write(op) || is_send(op)) && !request.fence && request.peer == first.peer &&
         request.local.on_accelerator();
}

// What a reply reads, if that is a unit or less of an accelerator's memory, and is still allowed.
Buffers memory_of(Context& context, const Operation& reply) {
  if (reply.header.opcode != Opcode::read_response || !reply.snapshot.empty() ||
      reply.size > Staging::unit) {
    return {};
  }
  Buffers memory = find_memory(context, reply.header, reply.size).value_or(Buffers());
  return memory.on_accelerator() ? memory : Buffers();
}

}  // namespace

bool Staging::store(const Buffers& to, std::uint64_t offset, Payload payload) {
  storing_ = true;
  bool stored = true;
  to.for_each(offset, payload.view().size(),
              [&](std::byte* at, std::size_t size, std::size_t done) {
                stored = stored && queue_store(at, {payload.data + done, size});
              });
  return stored;
}

void Staging::complete(Context& context, Request& request) {
  if (request.status != Status::success) wait_for_loads();
  if (storing_ && request.header.opcode == Opcode::read) {
    landing_.push_back(&request);
  } else {
    context.host.on_complete(request);
  }
}

bool Staging::finish(Context& context) {
  const bool landed = land();
  storing_ = lost_ = false;
  for (Request* request : landing_) {
    if (!landed && request->status == Status::success) request->status = Status::local_access;
    context.host.on_complete(*request);
  }
  landing_.clear();
  return landed;
}

const std::byte* Staging::fetch(const Buffers& from, std::uint64_t offset, std::uint32_t size) {
  return loaded(queue_load(from, offset, size));
}

const std::byte* Staging::fetch(const Request& request, std::uint64_t offset, std::uint32_t size) {
  const std::uint64_t index = offset / unit;
  if (offset % unit + size > unit) return fetch(request.local, offset, size);
  if (request.staged.size() <= index) {
    request.staged.resize(index);
    load_ahead(request);
  }
  if (take_lead(request.staged[index])) load_ahead(request);
  const std::byte* data = loaded(request.staged[index]);
  if (data == nullptr) {
    request.staged[index] = queue_load(request.local, index * unit, unit_size(request, index));
    data = loaded(request.staged[index]);
  }
  return data != nullptr ? data + offset % unit : nullptr;
}

void Staging::load_ahead(const Request& first) {
  std::uint32_t taken = 0;
  for (const Request* request = &first; taken < batch;) {
    if (const std::uint64_t index = request->staged.size(); index * unit < request->length) {
      const std::uint32_t size = unit_size(*request, index);
      const std::uint64_t position = queue_load(request->local, index * unit, size);
      request->staged.push_back(position | (taken == 0 ? leads_batch : 0));
      taken += std::max(size, least_load);
      continue;
    }
    request = request->later;
    if (request == nullptr || !may_load_with(*request, first)) break;
  }
  start_loads();
}

const std::byte* Staging::fetch(Context& context, const Operation& reply,
                                const Fifo<Operation>& following, std::uint32_t offset,
                                std::uint32_t size) {
  if (reply.staged == 0) load_ahead(context, reply, following);
  if (take_lead(reply.staged)) load_ahead(context, reply, following);
  const std::byte* data = loaded(reply.staged);
  if (data == nullptr) {
    const std::optional<Buffers> memory = find_memory(context, reply.header, reply.size);
    if (!memory) return nullptr;
    if (reply.size > unit) return fetch(*memory, offset, size);
    reply.staged = queue_load(*memory, 0, reply.size);
    data = loaded(reply.staged);
  }
  return data != nullptr ? data + offset : nullptr;
}

void Staging::load_ahead(Context& context, const Operation& first,
                         const Fifo<Operation>& following) {
  std::uint32_t taken = 0;
  for (std::uint32_t i = 0; i <= following.size() && taken < batch; ++i) {
    const Operation& reply = i == 0 ? first : following[i - 1];
    if (reply.staged != 0) continue;
    const Buffers memory = memory_of(context, reply);
    if (memory.size() == 0) break;
    reply.staged = queue_load(memory, 0, reply.size) | (taken == 0 ? leads_batch : 0);
    taken += std::max(reply.size, least_load);
  }
  start_loads();
}

}  // namespace softub
