#include "device/store/shard.hpp"

#include <bit>

namespace softub::store {
namespace {

// "softST" and the version, as they lie in memory.
constexpr std::uint64_t shard_magic = 0x0001'5453'7466'6F73;
constexpr std::uint64_t damaged_magic = ~shard_magic;
constexpr std::uint64_t shard_header_size = 4096;

struct ShardHeader {
  std::uint64_t magic;
  std::uint32_t number;
  std::uint32_t newest_shard;
  std::uint64_t epoch;
  std::uint32_t generation;
  std::uint32_t last_serial;
  // Microseconds, which go on from Home to Home; and the Home and its time when they were read.
  std::uint64_t clock;
  std::uint64_t home;
  Instant read_at;
  // By their Place, the next to leave first.
  std::array<List, 4> objects;
  // Those from before the last clear, which are freed as their room is needed.
  List cleared;
  // Where the last list of extents ended, since the next usually goes on from there.
  struct {
    std::uint32_t serial;
    std::uint32_t index;
    Ref ref;
  } cursor;
  Description description;
  Heap::State heap;
};
static_assert(sizeof(ShardHeader) <= shard_header_size);

std::uint64_t buckets_in(std::uint64_t segment_size) {
  return std::min<std::uint64_t>(whole_units(segment_size / 512), 16 << 20);
}

class Shard {
 public:
  Shard(ByteSpan memory, const Asker& asker, const Ask& ask)
      : header_(*reinterpret_cast<ShardHeader*>(memory.data())),
        buckets_(reinterpret_cast<Ref*>(memory.data() + shard_header_size),
                 buckets_in(memory.size())),
        heap_(memory, static_cast<Ref>((shard_header_size + buckets_.size_bytes()) / unit),
              header_.heap),
        asker_(asker),
        ask_(ask) {}

  bool open(const Item& first);
  Slot run(const Item& item);
  Slot run(const BriefItem& digests);
  Answer answer();
  void mark_damaged() { header_.magic = damaged_magic; }

 private:
  void catch_up();
  Entry find(const Item& item);
  Entry confirm(const Item& item);
  ExtentList extents(const Item& item);
  Entry reserve(const Item& item);
  Entry commit(const Item& item);
  Entry remove(const Item& item);
  Listed next(const Item& item);
  Description describe();

  // Buckets are in the order of their digests.
  std::size_t bucket_of(std::uint64_t high) const { return (high >> 32) * buckets_.size() >> 32; }
  Object& object(Ref ref) { return heap_.at(ref).object; }
  bool is_live(const Object& each) const {
    return each.place != Object::reserved && each.generation == header_.generation;
  }
  // With a `serial` of 0, the one that is committed.
  Ref look_up(KeyDigest digest, std::uint32_t serial = 0);
  Ref reservation(const Item& item);
  Entry entry_of(Ref ref);
  List& list_of(const Object& each);
  void move(Ref ref, Object::Place place);
  void drop(Ref ref);
  bool make_room(bool may_evict);

  ShardHeader& header_;
  std::span<Ref> buckets_;
  Heap heap_;
  const Asker& asker_;
  const Ask ask_;
  std::uint32_t evicted_ = 0;
};

bool Shard::open(const Item& first) {
  if (header_.magic == 0 && first.op == Op::describe && first.serial != 0) {
    header_ = {.magic = shard_magic, .number = first.serial, .newest_shard = first.serial};
    header_.description = {{first.size, first.start}, heap_.format(first.length)};
  }
  if (header_.magic != shard_magic) return false;
  catch_up();
  return true;
}

// With the time, and with what the client has heard from other shards.
void Shard::catch_up() {
  if (header_.home != asker_.home || asker_.now < header_.read_at) header_.read_at = asker_.now;
  const auto passed = std::chrono::floor<std::chrono::microseconds>(asker_.now - header_.read_at);
  header_.home = asker_.home;
  header_.read_at = header_.read_at + passed;
  header_.clock += passed.count();

  header_.newest_shard = std::max(header_.newest_shard, ask_.newest_shard);
  if (ask_.epoch > header_.epoch && header_.number <= ask_.epoch >> epoch_shift) {
    ++header_.generation;
    for (List& list : std::span(header_.objects).subspan(Object::evictable)) {
      heap_.splice(header_.cleared, list);
    }
  }
  header_.epoch = std::max(header_.epoch, ask_.epoch);

  const List& leased = header_.objects[Object::leased];
  while (leased.first != 0 && header_.clock - object(leased.first).used_at >
                                  static_cast<std::uint64_t>(lease_length.count())) {
    move(leased.first, Object::evictable);
  }
}

Slot Shard::run(const Item& item) {
  switch (item.op) {
    case Op::find:
      return std::bit_cast<Slot>(find(item));
    case Op::confirm:
      return std::bit_cast<Slot>(confirm(item));
    case Op::extents:
      return std::bit_cast<Slot>(extents(item));
    case Op::reserve:
      return std::bit_cast<Slot>(reserve(item));
    case Op::commit:
      return std::bit_cast<Slot>(commit(item));
    case Op::abort:
      if (const Ref ref = reservation(item)) drop(ref);
      break;
    case Op::remove:
      return std::bit_cast<Slot>(remove(item));
    case Op::next:
      return std::bit_cast<Slot>(next(item));
    case Op::describe:
      return std::bit_cast<Slot>(describe());
  }
  return {};
}

Slot Shard::run(const BriefItem& digests) {
  BriefResult result{};
  for (std::size_t i = 0; i < digests.size(); ++i) {
    const Entry entry = find({digests[i], Op::find, static_cast<std::uint8_t>(ask_.brief_flags)});
    result[i] = {entry.version, entry.size, entry.is_pinned, entry.length != entry.size ? 1U : 0U};
  }
  return std::bit_cast<Slot>(result);
}

Answer Shard::answer() {
  const List& evictable = header_.objects[Object::evictable];
  return {header_.newest_shard,
          evicted_,
          header_.epoch,
          heap_.free_bytes() + header_.cleared.bytes(),
          evictable.bytes(),
          evictable.first != 0 ? header_.clock - object(evictable.first).used_at : 0};
}

Ref Shard::look_up(KeyDigest digest, std::uint32_t serial) {
  for (Ref ref = buckets_[bucket_of(digest.high)]; ref != 0; ref = object(ref).chain) {
    const Object& each = object(ref);
    if (each.digest == digest && (serial != 0 ? each.serial == serial : is_live(each))) return ref;
  }
  return 0;
}

Ref Shard::reservation(const Item& item) {
  const Ref ref = look_up(item.digest, item.serial);
  return ref != 0 && object(ref).place == Object::reserved ? ref : 0;
}

Entry Shard::entry_of(Ref ref) {
  const Object& each = object(ref);
  return {Verdict::done,
          each.key_size,
          each.serial,
          each.version,
          each.size,
          each.start,
          each.length,
          heap_.contents(ref),
          heap_.at(ref).extents,
          each.tag,
          each.place == Object::pinned ? 1U : 0U};
}

List& Shard::list_of(const Object& each) {
  const std::size_t place = each.place % header_.objects.size();
  return place == Object::reserved || is_live(each) ? header_.objects[place] : header_.cleared;
}

// To the end of that list.
void Shard::move(Ref ref, Object::Place place) {
  Object& each = object(ref);
  heap_.unlink(list_of(each), ref);
  each.place = place;
  each.used_at = header_.clock;
  if (place != Object::leased) each.leases = 0;
  heap_.append(list_of(each), ref);
}

void Shard::drop(Ref ref) {
  const Object& each = object(ref);
  Ref* link = &buckets_[bucket_of(each.digest.high)];
  while (*link != ref) link = &object(*link).chain;
  *link = each.chain;
  heap_.unlink(list_of(each), ref);
  heap_.release(ref);
}

Entry Shard::find(const Item& item) {
  const Ref ref = look_up(item.digest);
  if (ref == 0) return {};
  Object& each = object(ref);
  const auto asks = [&](Flag flag) { return (item.flags & flag) != 0; };
  if (asks(pin)) {
    move(ref, Object::pinned);
  } else if (asks(lease) && each.place != Object::pinned) {
    move(ref, Object::leased);
    if (each.leases < UINT8_MAX) ++each.leases;
  } else if ((asks(use) && each.place == Object::evictable) ||
             (asks(unpin) && each.place == Object::pinned)) {
    move(ref, Object::evictable);
  }
  if (asks(use)) each.call = ask_.call;
  return entry_of(ref);
}

// With `use`, it has been read, which ends one lease.
Entry Shard::confirm(const Item& item) {
  const Ref ref = look_up(item.digest);
  if (ref == 0 || object(ref).serial != item.serial) return {};
  if ((item.flags & use) != 0) {
    Object& each = object(ref);
    if (each.place == Object::leased && --each.leases == 0) move(ref, Object::evictable);
    ++header_.description.hits;
  }
  return {Verdict::done};
}

ExtentList Shard::extents(const Item& item) {
  ExtentList list{};
  Ref ref = look_up(item.digest, item.serial);
  if (ref == 0) return list;
  auto& cursor = header_.cursor;
  if (cursor.serial != item.serial || cursor.index > item.index) cursor = {item.serial, 0, ref};
  for (; cursor.ref != 0 && cursor.index < item.index + list.size(); ++cursor.index) {
    const std::uint32_t place = cursor.index - item.index;
    if (place < list.size()) list[place] = heap_.contents(cursor.ref);
    cursor.ref = heap_.at(cursor.ref).next_extent;
  }
  return list;
}

// A call does not evict what it has used itself, so a prompt's end never pushes out its start.
bool Shard::make_room(bool may_evict) {
  Ref ref = header_.cleared.first;
  if (ref == 0) {
    ref = header_.objects[Object::evictable].first;
    if (!may_evict || ref == 0 || object(ref).call == ask_.call) return false;
    ++evicted_;
    ++header_.description.evicted;
  }
  drop(ref);
  return true;
}

Entry Shard::reserve(const Item& item) {
  if ((item.flags & replace) == 0 && find(item).verdict == Verdict::done) return {Verdict::exists};
  if (item.key_size > max_key_size || item.length > max_shard_size) return {Verdict::full};
  const std::uint64_t cost = cost_of(item.key_size, item.length);
  Ref ref = heap_.allocate(cost - node_size);
  if (ref == 0) {
    // Nothing is evicted for an object that would not fit even so.
    if (const Answer room = answer(); cost > room.free + room.evictable) return {Verdict::full};
    while (ref == 0 && make_room((item.flags & evict_nothing) == 0))
      ref = heap_.allocate(cost - node_size);
    if (ref == 0) return {Verdict::full};
  }
  if (++header_.last_serial == 0) ++header_.last_serial;
  Ref& bucket = buckets_[bucket_of(item.digest.high)];
  object(ref) = {.digest = item.digest,
                 .version = item.version,
                 .size = item.size,
                 .start = item.start,
                 .length = item.length,
                 .call = ask_.call,
                 .token_id = asker_.token_id,
                 .token_value = asker_.token_value,
                 .chain = std::exchange(bucket, ref),
                 .generation = header_.generation,
                 .serial = header_.last_serial,
                 .tag = item.tag,
                 .key_size = item.key_size,
                 .place = Object::reserved};
  heap_.append(header_.objects[Object::reserved], ref);
  return entry_of(ref);
}

Entry Shard::commit(const Item& item) {
  const Ref ref = reservation(item);
  if (ref == 0) return {};
  const Object& mine = object(ref);
  if (mine.generation != header_.generation || mine.is_removed != 0) {
    drop(ref);
    return {};
  }
  const bool is_pinned = (item.flags & pin) != 0;
  if (const Ref old = look_up(item.digest)) {
    const bool replaces = (item.flags & replace) != 0;
    if (!replaces || object(old).version > mine.version) {
      if (is_pinned) move(old, Object::pinned);
      drop(ref);
      // A later version counts as having replaced this one.
      return {replaces ? Verdict::done : Verdict::exists};
    }
    drop(old);
  }
  move(ref, is_pinned ? Object::pinned : Object::evictable);
  ++header_.description.stored;
  return {Verdict::done};
}

// A reservation stays until its writer has done with it, but is never committed.
Entry Shard::remove(const Item& item) {
  Entry removed;
  for (Ref next = buckets_[bucket_of(item.digest.high)]; next != 0;) {
    const Ref ref = std::exchange(next, object(next).chain);
    Object& each = object(ref);
    if (each.digest != item.digest || each.version >= item.version) continue;
    if (each.place == Object::reserved) {
      each.is_removed = 1;
      continue;
    }
    if (is_live(each)) removed = entry_of(ref);
    drop(ref);
  }
  return removed;
}

Listed Shard::next(const Item& item) {
  for (std::size_t bucket = bucket_of(item.digest.high); bucket <= bucket_of(item.size); ++bucket) {
    Ref best = 0;
    for (Ref ref = buckets_[bucket]; ref != 0; ref = object(ref).chain) {
      const Object& each = object(ref);
      if (is_live(each) && each.digest > item.digest && each.digest.high <= item.size &&
          (best == 0 || each.digest < object(best).digest)) {
        best = ref;
      }
    }
    if (best == 0) continue;
    const Object& found = object(best);
    return {found.digest, heap_.contents(best), found.key_size, found.serial};
  }
  return {};
}

// A reservation is freed only once no write to it can land, so no time limit ends it.
Description Shard::describe() {
  for (Ref next = header_.objects[Object::reserved].first; next != 0;) {
    const Ref ref = std::exchange(next, heap_.at(next).next);
    const Object& each = object(ref);
    const bool is_askers =
        each.token_id == asker_.token_id && each.token_value == asker_.token_value;
    if (is_askers ? each.call < ask_.oldest_call
                  : !asker_.may_write(each.token_id, each.token_value)) {
      drop(ref);
    }
  }
  Description description = header_.description;
  description.pinned = header_.objects[Object::pinned].bytes();
  description.objects = 0;
  for (const List& list : std::span(header_.objects).subspan(Object::evictable)) {
    description.objects += list.count;
  }
  return description;
}

template <typename T>
T load_slot(ByteView message, std::size_t index) {
  Slot slot;
  std::memcpy(slot.data(), message.data() + index * unit, unit);
  return std::bit_cast<T>(slot);
}

}  // namespace

std::uint64_t room_in(std::uint64_t segment_size) {
  return (segment_size - shard_header_size - buckets_in(segment_size) * sizeof(Ref)) / unit * unit;
}

bool serve(ByteSpan memory, const Asker& asker, ByteView message, ByteSpan answer) {
  const std::size_t slots = message.size() / unit;
  if (memory.size() < min_shard_size || memory.size() > max_shard_size || slots < 2 ||
      reinterpret_cast<std::uintptr_t>(memory.data()) % unit != 0 || message.size() % unit != 0 ||
      slots > 1 + max_items || load_slot<Ask>(message, 0).version != protocol_version) {
    return false;
  }
  const auto store = [&](std::size_t index, const Slot& slot) {
    std::memcpy(answer.data() + index * unit, slot.data(), unit);
  };
  const auto ask = load_slot<Ask>(message, 0);
  Shard shard(memory, asker, ask);
  try {
    if (!shard.open(ask.is_brief != 0 ? Item{} : load_slot<Item>(message, 1))) return false;
    for (std::size_t i = 1; i < slots; ++i) {
      store(i, ask.is_brief != 0 ? shard.run(load_slot<BriefItem>(message, i))
                                 : shard.run(load_slot<Item>(message, i)));
    }
    store(0, std::bit_cast<Slot>(shard.answer()));
  } catch (const Damaged&) {
    shard.mark_damaged();
    return false;
  }
  return true;
}

}  // namespace softub::store
