// Every verb but put. Nothing is locked while an object is read: the shard then confirms that the
// object is still there, and so was there throughout.
#include <ranges>

#include "bindings/store/call.hpp"

namespace softub::python {
namespace {

// Whether the object may be read into the key's buffers.
StoreBatch::Outcome check_fit(const StoreBatch& batch, const StoreBatch::Key& key,
                              const store::Entry& entry) {
  if (batch.verb == StoreBatch::Verb::get && entry.size != key.buffer_size) {
    return StoreBatch::Outcome::wrong_size;
  }
  const bool tags_differ = key.tag != 0 && entry.tag != 0 && key.tag != entry.tag;
  return tags_differ ? StoreBatch::Outcome::wrong_tag : StoreBatch::Outcome::done;
}

// Returns the keys whose objects went, or whose shards failed, meanwhile.
std::vector<std::uint32_t> read_pieces(StoreCall& call, StoreBatch& batch,
                                       std::span<StoreCall::Piece* const> pieces) {
  call.list_extents(batch, pieces);
  if (batch.verb == StoreBatch::Verb::fetch) {
    call.hold_gil();
    for (const StoreCall::Piece* piece : pieces) {
      if (piece->entry.start == 0) batch.allocate(batch.keys[piece->key]);
    }
  }
  Plan data{Opcode::read, 0, nullptr, batch.after_streams};
  data.pieces.reserve(pieces.size());
  for (const StoreCall::Piece* piece : pieces) {
    if (!piece->is_gone) StoreCall::add_transfer(data, batch, *piece);
  }
  for (std::uint32_t i = pieces.size(); i-- > 0;) {
    const StoreCall::Piece& piece = *pieces[i];
    if (std::exchange(pieces[i]->is_gone, true)) continue;
    call.ask(piece.shard, i,
             {batch.keys[piece.key].digest, store::Op::confirm, store::use, 0, piece.entry.serial});
  }
  call.run<store::Entry>(
      [&](std::uint32_t, std::uint32_t i, const store::Entry& entry) {
        pieces[i]->is_gone = entry.verdict != store::Verdict::done;
      },
      &data);

  std::vector<std::uint32_t> again;
  for (const StoreCall::Piece* piece : pieces) {
    if (!piece->is_gone || (!again.empty() && again.back() == piece->key)) continue;
    again.push_back(piece->key);
    batch.overwritten += call.shards[piece->shard].has_failed ? 0 : 1;
  }
  for (const StoreCall::Piece* piece : pieces)
    batch.keys[piece->key].outcome = StoreBatch::Outcome::done;
  for (const std::uint32_t key : again) batch.keys[key].outcome = StoreBatch::Outcome::none;
  return again;
}

}  // namespace

std::vector<std::uint32_t> get_objects(StoreCall& call, StoreBatch& batch,
                                       std::span<const std::uint32_t> keys) {
  const bool removes = batch.verb == StoreBatch::Verb::remove;
  const store::Item item{.op = removes ? store::Op::remove : store::Op::find,
                         .flags = batch.flags,
                         .version = UINT64_MAX};
  std::vector<StoreCall::Piece> found = batch.verb == StoreBatch::Verb::look_up
                                            ? call.locate_briefly(batch, keys, batch.flags)
                                            : call.locate(batch, keys, item);
  std::vector<StoreCall::Piece*> to_read;
  for_each_key(keys, found, [&](std::uint32_t place, StoreCall::Pieces pieces) {
    StoreBatch::Key& key = batch.keys[place];
    // The rest of an object that is being removed may have gone in an earlier try.
    if (removes && !pieces.empty()) key.outcome = StoreBatch::Outcome::done;
    const std::vector<StoreCall::Piece*> chosen = call.choose(pieces);
    if (chosen.empty()) return;
    key.size = chosen.front()->entry.size;
    const StoreBatch::Outcome fit = check_fit(batch, key, chosen.front()->entry);
    if (removes || batch.verb == StoreBatch::Verb::look_up || fit != StoreBatch::Outcome::done) {
      key.outcome = fit;
    } else {
      to_read.insert(to_read.end(), chosen.begin(), chosen.end());
    }
  });
  return to_read.empty() ? std::vector<std::uint32_t>{} : read_pieces(call, batch, to_read);
}

}  // namespace softub::python
