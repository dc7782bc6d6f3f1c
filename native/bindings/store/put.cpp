// A put asks every shard what it has, reserves room, and then writes and commits.
#include <ranges>

#include "bindings/store/placement.hpp"

namespace softub::python {
namespace {

class PutRounds {
 public:
  PutRounds(StoreCall& call, StoreBatch& batch, std::span<const std::uint32_t> keys)
      : call_(call), batch_(batch), keys_(keys), replaces_((batch.flags & store::replace) != 0) {}

  std::vector<std::uint32_t> run(const StoreExtent& whole);

 private:
  using Outcome = StoreBatch::Outcome;
  using Piece = StoreCall::Piece;

  // An object to be written.
  struct Write {
    std::uint32_t key = 0;
    // What the shards have of it now: an object to replace, or what is left of one.
    StoreCall::Pieces old;
    std::uint64_t version = 0;
    std::uint8_t flags = 0;
    // For each copy.
    std::vector<std::vector<Piece>> reserved;
    bool is_placed = false;
  };

  void look(const StoreExtent& whole);
  void remove_remains();
  void reserve();
  void reserve_copies(StorePlacement& placement);
  void write_and_commit();
  void remove_old();
  // A racing write of a later version stays.
  void ask_to_remove(const Piece& old, const Write& write) {
    call_.ask(old.shard, 0,
              {batch_.keys[old.key].digest, store::Op::remove, 0, 0, 0, write.version});
  }
  store::Item item_for(store::Op op, const Piece& piece, std::uint8_t flags = 0) const {
    return {batch_.keys[piece.key].digest, op, flags, 0, piece.entry.serial};
  }

  StoreCall& call_;
  StoreBatch& batch_;
  const std::span<const std::uint32_t> keys_;
  const bool replaces_;
  std::vector<Piece> found_;
  std::vector<Write> writes_;
  // Reservations of copies that could not be completed.
  std::vector<Piece> unused_;
  std::uint64_t epoch_ = 0;
  bool may_evict_ = true;
};

void PutRounds::look(const StoreExtent& whole) {
  if (batch_.mark == 0) batch_.mark = Random(call_.number()).next() | 1;
  const std::uint8_t pins = batch_.flags & store::pin;
  found_ = call_.locate_briefly(batch_, keys_, store::use | (replaces_ ? 0 : pins));
  epoch_ = call_.epoch();
  // A pause is to cost no object of a store that has room for them all.
  std::uint64_t silent_room = whole.free_elsewhere;
  for (const StoreCall::Shard& shard : call_.shards)
    silent_room += shard.has_failed ? shard.answer.free : 0;
  may_evict_ = silent_room <= whole.capacity / 16;
  // A shard that it has not heard from might have the key.
  if (!call_.knows_every_shard() || (replaces_ && !call_.failures.empty())) return;
  writes_.reserve(keys_.size());
  for_each_key(keys_, found_, [&](std::uint32_t place, StoreCall::Pieces old) {
    StoreBatch::Key& key = batch_.keys[place];
    if (const std::vector<Piece*> whole_old = call_.choose(old); !replaces_ && !whole_old.empty()) {
      // An earlier try may have committed it, and got no answer.
      const bool is_own =
          static_cast<std::uint32_t>(whole_old.front()->entry.version) == batch_.mark;
      key.outcome = is_own ? Outcome::done : Outcome::exists;
    } else if (store::cost_of(key.text_size, key.buffer_size) > whole.capacity &&
               whole.capacity != 0) {
      key.outcome = Outcome::too_large;
    } else {
      // The upper half counts replacements, and the lower decides between writers that race.
      const std::uint64_t before = old.empty() ? 0 : old.front().entry.version >> 32;
      const bool was_pinned = !old.empty() && old.front().entry.is_pinned != 0;
      writes_.push_back({place, old, (before + 1) << 32 | batch_.mark,
                         std::uint8_t(pins | (replaces_ && was_pinned ? store::pin : 0) |
                                      (replaces_ || !old.empty() ? store::replace : 0))});
    }
  });
}

// The pieces of an object whose rest has been evicted or lost are only in the way.
void PutRounds::remove_remains() {
  for (const Write& write : writes_) {
    if (write.old.empty() || !call_.choose(write.old).empty()) continue;
    for (const Piece& old : write.old) ask_to_remove(old, write);
  }
  call_.run<store::Entry>([](auto...) {});
}

// A shard may refuse, since others write too, and then the object is placed again.
void PutRounds::reserve() {
  StorePlacement placement(call_.shards, may_evict_);
  while (!std::ranges::all_of(writes_, &Write::is_placed)) reserve_copies(placement);
}

void PutRounds::reserve_copies(StorePlacement& placement) {
  struct Wanted {
    Write& write;
    Piece piece;
  };
  std::vector<Wanted> wanted;
  std::vector<std::pair<Write*, std::size_t>> copies;
  wanted.reserve(writes_.size() * batch_.copies);
  for (Write& write : writes_) {
    if (std::exchange(write.is_placed, true)) continue;
    const StoreBatch::Key& key = batch_.keys[write.key];
    std::vector<StorePlacement::Share> other;
    for (const auto& copy : write.reserved) {
      for (const Piece& piece : copy) other.push_back({piece.shard});
    }
    for (std::size_t n = write.reserved.size(); n < batch_.copies; ++n) {
      other = placement.place(key, other, write.old);
      if (other.empty()) break;
      for (const auto& [shard, bytes] : other) {
        call_.ask(
            shard, wanted.size(),
            {key.digest, store::Op::reserve,
             std::uint8_t(write.flags | (may_evict_ ? 0 : store::evict_nothing)), key.text_size, 0,
             write.version, key.buffer_size, bytes.address, bytes.size, key.tag});
        wanted.push_back({write, {write.key, shard}});
      }
      copies.emplace_back(&write, other.size());
    }
  }
  call_.run<store::Entry>([&](std::uint32_t, std::uint32_t i, const store::Entry& entry) {
    wanted[i].piece.entry = entry;
  });

  auto next = wanted.begin();
  for (const auto& [write, count] : copies) {
    std::vector<Piece> copy;
    for (std::size_t n = 0; n < count; ++n) {
      Piece& piece = (next++)->piece;
      if (piece.entry.verdict == store::Verdict::done) {
        copy.push_back(std::move(piece));
      } else if (piece.entry.verdict == store::Verdict::exists) {
        batch_.keys[write->key].outcome = Outcome::exists;
      } else {
        placement.exclude(piece.shard);
      }
    }
    if (copy.size() == count) {
      write->reserved.push_back(std::move(copy));
    } else {
      unused_.insert(unused_.end(), copy.begin(), copy.end());
      write->is_placed = batch_.keys[write->key].outcome == Outcome::exists;
    }
  }
}

void PutRounds::write_and_commit() {
  const bool was_cleared = call_.epoch() != epoch_;
  std::vector<Piece*> pieces;
  for (Write& write : writes_) {
    StoreBatch::Key& key = batch_.keys[write.key];
    if (was_cleared) key.outcome = Outcome::dropped;
    for (auto& copy : write.reserved) {
      for (Piece& piece : copy) {
        if (key.outcome == Outcome::none) {
          pieces.push_back(&piece);
        } else {
          unused_.push_back(piece);
        }
      }
    }
  }
  call_.list_extents(batch_, pieces);
  Plan data{Opcode::write, 0, nullptr, batch_.after_streams};
  data.pieces.reserve(2 * pieces.size());
  for (const Piece* piece : pieces) {
    const StoreBatch::Key& key = batch_.keys[piece->key];
    if (key.text_size != 0) {
      data.pieces.push_back({&batch_.texts[key.text], piece->entry.extent.start * store::unit,
                             store::whole_units(key.text_size), piece->shard, piece->key});
    }
    StoreCall::add_transfer(data, batch_, *piece);
    // A new shard is filled from its start. The executor sees to long copies itself.
    if (const Remote& remote = call_.shards[piece->shard].remote; remote.lease) {
      remote.lease->prefault_around(remote.address + piece->entry.extent.start * store::unit,
                                    std::min<std::uint64_t>(piece->entry.length, long_copy));
    }
  }
  // A write that fails at this end would not stop the commit that has been sent behind it.
  if (batch_.has_accelerated_parts || call_.has_injected_faults()) {
    call_.run<store::Entry>([](auto...) {}, &data);
    data.pieces.clear();
  }

  constexpr std::uint32_t nobody = UINT32_MAX;
  for (const Piece& piece : unused_)
    call_.ask(piece.shard, nobody, item_for(store::Op::abort, piece));
  // Backwards, and with the keys that were there, so that the earlier are the more recently used.
  auto there = found_.rbegin();
  auto write = writes_.rbegin();
  const auto use_from = [&](std::uint32_t key, bool is_needed) {
    for (; there != found_.rend() && there->key >= key; ++there) {
      if (is_needed) call_.ask(there->shard, nobody, item_for(store::Op::find, *there, store::use));
    }
  };
  for (std::uint32_t i = pieces.size(); i-- > 0;) {
    Piece& piece = *pieces[i];
    use_from(piece.key, i + 1 != pieces.size());
    while (write->key != piece.key) ++write;
    piece.is_gone = true;
    const store::Op op = call_.has_failed_locally ? store::Op::abort : store::Op::commit;
    call_.ask(piece.shard, i, item_for(op, piece, write->flags));
  }
  use_from(0, !pieces.empty());
  call_.run<store::Entry>(
      [&](std::uint32_t, std::uint32_t i, const store::Entry& entry) {
        if (i == nobody || call_.has_failed_locally) return;
        pieces[i]->is_gone = false;
        pieces[i]->entry.verdict = entry.verdict;
      },
      &data);
}

void PutRounds::remove_old() {
  for (const Write& write : writes_) {
    if (batch_.keys[write.key].outcome != Outcome::done) continue;
    for (const Piece& old : write.old) {
      const auto has_replaced = [&](const std::vector<Piece>& copy) {
        return std::ranges::count(copy, old.shard, &Piece::shard) != 0;
      };
      if (std::ranges::none_of(write.reserved, has_replaced)) ask_to_remove(old, write);
    }
  }
  call_.run<store::Entry>([](auto...) {});
}

std::vector<std::uint32_t> PutRounds::run(const StoreExtent& whole) {
  look(whole);
  if (writes_.empty()) return {};
  if (whole.is_all_given && call_.failures.empty()) remove_remains();
  reserve();
  write_and_commit();

  const bool has_shards = !std::ranges::all_of(call_.shards, &StoreCall::Shard::has_failed);
  for (const Write& write : writes_) {
    Outcome& outcome = batch_.keys[write.key].outcome;
    if (outcome != Outcome::none) continue;
    if (write.reserved.empty() && has_shards) outcome = Outcome::full;
    std::size_t copies = 0;
    for (const std::vector<Piece>& copy : write.reserved) {
      const auto has = [&](store::Verdict verdict) {
        return std::ranges::any_of(copy,
                                   [&](const Piece& p) { return p.entry.verdict == verdict; });
      };
      if (std::ranges::any_of(copy, &Piece::is_gone)) continue;
      if (has(store::Verdict::absent)) {
        outcome = Outcome::dropped;
      } else if (has(store::Verdict::exists)) {
        outcome = Outcome::exists;
      } else {
        ++copies;
      }
    }
    if (copies != 0 && outcome != Outcome::dropped) outcome = Outcome::done;
    if (outcome == Outcome::done && copies < batch_.copies) ++batch_.single_copies;
  }
  remove_old();

  std::vector<std::uint32_t> again;
  for (const Write& write : writes_) {
    Outcome& outcome = batch_.keys[write.key].outcome;
    const auto may_be_left = [&](const Piece& old) { return call_.shards[old.shard].has_failed; };
    if (replaces_ && std::ranges::any_of(write.old, may_be_left)) outcome = Outcome::none;
    if (outcome == Outcome::none && has_shards) again.push_back(write.key);
  }
  return again;
}

}  // namespace

std::vector<std::uint32_t> put_objects(StoreCall& call, StoreBatch& batch,
                                       std::span<const std::uint32_t> keys,
                                       const StoreExtent& whole) {
  return PutRounds(call, batch, keys).run(whole);
}

}  // namespace softub::python
