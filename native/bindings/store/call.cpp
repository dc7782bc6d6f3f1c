#include "bindings/store/call.hpp"

#include <ranges>

namespace softub::python {
namespace {

// A message and its answer lie side by side. Only a shard's last message may be short.
constexpr std::size_t slots_per_exchange = 2 * (1 + std::size_t{store::max_items});

std::size_t items_in_message(const StoreCall::Shard& shard, std::size_t message) {
  return std::min<std::size_t>(store::max_items, shard.items.size() - message * store::max_items);
}

// Whether a late one would do no more than a lookup does, or leave a reservation to be freed.
bool is_harmless(const store::Item& item) {
  return item.op != store::Op::commit && item.op != store::Op::remove &&
         (item.flags & (store::pin | store::unpin)) == 0;
}

void sort_pieces(StoreCall::Pieces pieces) {
  std::ranges::sort(pieces, {}, [](const StoreCall::Piece& piece) {
    return std::pair(piece.key, ~piece.entry.version);
  });
}

}  // namespace

StoreCall::StoreCall(StoreSession& session, const std::vector<const StoreShard*>& listed,
                     double seconds, double max_silence)
    : session_(session),
      first_newest_shard_(session.newest_shard),
      first_epoch_(session.epoch),
      seconds_(seconds),
      executor_(true, max_silence, with_gil) {
  shards.reserve(listed.size());
  for (const StoreShard* each : listed) {
    shards.push_back({*each, nb::cast<const Remote&>(each->import), false, {.free = each->free}});
  }
  ask_ = {
      .newest_shard = session.newest_shard, .epoch = session.epoch, .call = ++session.last_call};
  session.calls.insert(ask_.call);
  ask_.oldest_call = *session.calls.begin();
}

// Its reservations count as abandoned only once none of its writes can land. The session takes only
// news, since it may have been reset meanwhile.
StoreCall::~StoreCall() {
  executor_.finish();
  session_.calls.erase(ask_.call);
  for (const Shard& shard : shards) shard.listed.free = shard.answer.free;
  if (ask_.newest_shard > first_newest_shard_) {
    session_.newest_shard = std::max(session_.newest_shard, ask_.newest_shard);
  }
  if (ask_.epoch > first_epoch_) session_.epoch = std::max(session_.epoch, ask_.epoch);
}

void StoreCall::ask(std::uint32_t shard, std::uint32_t owner, const store::Item& item) {
  if (shards[shard].has_failed) return;
  shards[shard].items.push_back(item);
  shards[shard].owners.push_back(owner);
}

const store::Slot& StoreCall::result_of(const Shard& shard, std::size_t item) {
  const std::size_t message = item / store::max_items;
  return shard.messages[message * slots_per_exchange + items_in_message(shard, message) + 2 +
                        item % store::max_items];
}

void StoreCall::add_messages(Plan& plan, std::uint32_t index) {
  Shard& shard = shards[index];
  const std::size_t count = (shard.items.size() + store::max_items - 1) / store::max_items;
  shard.messages.resize(2 * (count + shard.items.size()));
  for (std::size_t message = 0; message < count; ++message) {
    store::Slot* slots = &shard.messages[message * slots_per_exchange];
    const auto items = std::span(shard.items)
                           .subspan(message * store::max_items, items_in_message(shard, message));
    slots[0] = std::bit_cast<store::Slot>(ask_);
    std::memcpy(&slots[1], items.data(), items.size_bytes());
    const bool are_harmless = ask_.is_brief != 0
                                  ? is_harmless({.flags = std::uint8_t(ask_.brief_flags)})
                                  : std::ranges::all_of(items, is_harmless);
    plan.is_harmless = plan.is_harmless && are_harmless;
    plan.pieces.push_back(
        {reinterpret_cast<std::byte*>(slots), 0, (1 + items.size()) * store::unit, index});
  }
}

void StoreCall::exchange(const Plan* data) {
  questions_.pieces.clear();
  questions_.is_harmless = true;
  PlanImports imports;
  for (std::uint32_t s = 0; s < shards.size(); ++s) {
    if (shards[s].has_failed) continue;
    add_messages(questions_, s);
    imports[s] = {&shards[s].remote, shards[s].listed.import};
  }
  const bool has_data = data != nullptr && !data->pieces.empty();
  if (!has_data && questions_.pieces.empty()) return;
  if (has_data) executor_.add(*data, imports);
  executor_.add(questions_, imports);
  if (!executor_.run(seconds_)) throw TimedOut{};
  for (auto& [step, shard, completion, pieces] : executor_.failures()) {
    if (std::exchange(shards[shard].has_failed, true)) continue;
    failures.emplace_back(shard, std::move(completion));
  }
  has_failed_locally = has_failed_locally || executor_.has_failed_locally();
  executor_.next_round();

  for (Shard& shard : shards) {
    for (std::size_t i = 0; i < shard.items.size() && !shard.has_failed; i += store::max_items) {
      shard.answer = std::bit_cast<store::Answer>((&result_of(shard, i))[-1]);
      evicted += shard.answer.evicted;
    }
    ask_.epoch = std::max(ask_.epoch, shard.answer.epoch);
    ask_.newest_shard = std::max(ask_.newest_shard, shard.answer.newest_shard);
  }
}

std::vector<StoreCall::Piece> StoreCall::locate(const StoreBatch& batch,
                                                std::span<const std::uint32_t> keys,
                                                store::Item item) {
  std::vector<Piece> pieces;
  do {
    if (item.op != store::Op::remove) pieces.clear();
    for (std::uint32_t s = 0; s < shards.size(); ++s) {
      shards[s].items.reserve(keys.size());
      shards[s].owners.reserve(keys.size());
      // The earlier keys are then the more recently used.
      for (const std::uint32_t key : std::views::reverse(keys)) {
        item.digest = batch.keys[key].digest;
        ask(s, key, item);
      }
    }
    run<store::Entry>([&](std::uint32_t shard, std::uint32_t key, const store::Entry& entry) {
      if (entry.verdict == store::Verdict::done) pieces.push_back({key, shard, entry});
    });
  } while (!keys.empty() && has_missed_a_clear());
  sort_pieces(pieces);
  return pieces;
}

std::vector<StoreCall::Piece> StoreCall::locate_briefly(const StoreBatch& batch,
                                                        std::span<const std::uint32_t> keys,
                                                        std::uint8_t flags) {
  constexpr std::size_t per_item = std::tuple_size_v<store::BriefItem>;
  // Backwards, as in locate(). An item's owner is how many keys are left with its own.
  for (std::size_t left = keys.size(); left > 0; left -= std::min(left, per_item)) {
    store::BriefItem digests{};
    for (std::size_t i = 0; i < std::min(left, per_item); ++i) {
      digests[i] = batch.keys[keys[left - 1 - i]].digest;
    }
    for (std::uint32_t s = 0; s < shards.size(); ++s)
      ask(s, left, std::bit_cast<store::Item>(digests));
  }
  std::vector<Piece> pieces;
  bool has_pieces = false;
  ask_.is_brief = 1;
  ask_.brief_flags = flags;
  run<store::BriefResult>(
      [&](std::uint32_t shard, std::size_t left, const store::BriefResult& all) {
        for (std::size_t i = 0; i < std::min(left, per_item); ++i) {
          if (all[i].version == 0) continue;
          has_pieces = has_pieces || all[i].is_piece != 0;
          pieces.push_back({keys[left - 1 - i],
                            shard,
                            {.verdict = store::Verdict::done,
                             .version = all[i].version,
                             .size = all[i].size,
                             .length = all[i].size,
                             .is_pinned = all[i].is_pinned}});
        }
      });
  ask_.is_brief = 0;
  if (has_pieces || has_missed_a_clear()) {
    return locate(batch, keys, {.flags = std::uint8_t(flags & ~store::lease)});
  }
  sort_pieces(pieces);
  return pieces;
}

bool StoreCall::has_missed_a_clear() const {
  return std::ranges::any_of(shards, [&](const Shard& shard) {
    return !shard.has_failed && shard.answer.epoch < ask_.epoch;
  });
}

std::vector<StoreCall::Piece*> StoreCall::choose(Pieces pieces) const {
  std::vector<Piece*> chosen;
  for (auto first = pieces.begin(); first != pieces.end();) {
    const store::Entry& whole = first->entry;
    const auto end = std::ranges::find_if(first, pieces.end(), [&](const Piece& each) {
      return each.entry.version != whole.version;
    });
    for (std::uint64_t covered = 0;;) {
      Piece* best = nullptr;
      for (Piece& each : Pieces(first, end)) {
        const store::Entry& entry = each.entry;
        if ((covered - entry.start < entry.length || whole.size == 0) &&
            (best == nullptr ||
             shards[each.shard].listed.distance < shards[best->shard].listed.distance)) {
          best = &each;
        }
      }
      if (best == nullptr) break;
      chosen.push_back(best);
      covered = best->entry.start + best->entry.length;
      if (covered >= whole.size) return chosen;
    }
    chosen.clear();
    first = end;
  }
  return chosen;
}

void StoreCall::list_extents(const StoreBatch& batch, std::span<Piece* const> pieces) {
  constexpr std::uint32_t per_item = std::tuple_size_v<store::ExtentList>;
  bool is_needed = false;
  for (std::uint32_t i = 0; i < pieces.size(); ++i) {
    const Piece& piece = *pieces[i];
    // A damaged shard could claim any number.
    const std::uint64_t most = shards[piece.shard].remote.size / store::node_size;
    for (std::uint32_t index = 1; index < std::min<std::uint64_t>(piece.entry.extents, most);
         index += per_item) {
      is_needed = true;
      ask(piece.shard, i,
          {.digest = batch.keys[piece.key].digest,
           .op = store::Op::extents,
           .serial = piece.entry.serial,
           .index = index});
    }
  }
  if (!is_needed) return;
  run<store::ExtentList>([&](std::uint32_t, std::uint32_t i, const store::ExtentList& list) {
    pieces[i]->is_gone = pieces[i]->is_gone || list.front().start == 0;
    pieces[i]->extents.insert(pieces[i]->extents.end(), list.begin(), list.end());
  });
}

void StoreCall::add_transfer(Plan& plan, const StoreBatch& batch, const Piece& piece) {
  const StoreBatch::Key& key = batch.keys[piece.key];
  // All in the object's own offsets.
  const Span wanted =
      Span{piece.entry.start, piece.entry.length} & Span{key.offset, key.buffer_size};
  std::size_t part = key.first_part;
  std::uint64_t part_start = key.offset;
  std::uint64_t extent_start = piece.entry.start;
  const auto add = [&](store::Extent extent, std::uint64_t skipped) {
    const Span held{extent_start, extent.units * store::unit - skipped};
    for (Span left = held & wanted; !left.empty();) {
      const ByteSpan local = batch.parts[part];
      const Span moved = left & Span{part_start, local.size()};
      if (moved.empty()) {
        part_start += batch.parts[part++].size();
        continue;
      }
      plan.pieces.push_back({local.data() + (moved.address - part_start),
                             extent.start * store::unit + skipped + (moved.address - held.address),
                             moved.size, piece.shard, piece.key});
      left = Span::between(moved.end(), left.end());
    }
    extent_start = held.end();
  };
  add(piece.entry.extent, store::whole_units(piece.entry.key_size));
  for (const store::Extent& extent : piece.extents) add(extent, 0);
}

}  // namespace softub::python
