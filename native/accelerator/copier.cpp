#include "accelerator/copier.hpp"

#include <algorithm>
#include <mutex>

namespace softub {

struct Copier::Resources {
  std::unique_ptr<Stream> stream;
  std::shared_ptr<std::byte> slots;
};

namespace {

struct IdleCopiers {
  std::mutex mutex;
  std::vector<std::unique_ptr<Copier::Resources>> all;
};

IdleCopiers& idle_copiers(const Accelerator& accelerator) {
  static auto* const by_number = new std::array<IdleCopiers, max_accelerators>;
  return (*by_number)[accelerator.number];
}

// As many bytes as one slot holds: their way into it, and their way out.
struct SlotLoad {
  std::vector<Copy> in;
  std::vector<Copy> out;
  std::unique_ptr<Event> moved;
};

class SlotCutter {
 public:
  explicit SlotCutter(std::span<const Copy> copies) : rest_(copies) {}

  bool has_more() const { return !rest_.empty(); }

  void cut(std::byte* slot, SlotLoad& load) {
    load.in.clear();
    load.out.clear();
    std::uint64_t used = 0;
    for (std::size_t count = 0;
         has_more() && used < Copier::slot_size && count < Copier::max_copies_per_slot; ++count) {
      const Copy& copy = rest_.front();
      const std::uint64_t size = std::min(copy.size - done_, Copier::slot_size - used);
      append_joined(load.in, {slot + used, copy.from + done_, size});
      append_joined(load.out, {copy.to + done_, slot + used, size});
      used += size;
      done_ += size;
      if (done_ < copy.size) continue;
      rest_ = rest_.subspan(1);
      done_ = 0;
    }
  }

 private:
  std::span<const Copy> rest_;
  std::uint64_t done_ = 0;
};

}  // namespace

Copier::Copier(Accelerator& accelerator) : accelerator_(accelerator) {
  IdleCopiers& idle = idle_copiers(accelerator);
  if (const std::lock_guard lock(idle.mutex); !idle.all.empty()) {
    resources_ = std::move(idle.all.back());
    idle.all.pop_back();
    return;
  }
  resources_ = std::make_unique<Resources>(accelerator.make_stream(Stream::Use::bulk));
}

Copier::~Copier() {
  try {
    if (std::uncaught_exceptions() != 0) resources_->stream->wait();
    IdleCopiers& idle = idle_copiers(accelerator_);
    const std::lock_guard lock(idle.mutex);
    idle.all.push_back(std::move(resources_));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a failed stream is dropped
  }
}

std::byte* Copier::slot(std::size_t number) {
  if (!resources_->slots) resources_->slots = allocate_pinned(accelerator_, 2 * slot_size);
  return resources_->slots.get() + number * slot_size;
}

void Copier::copy(std::span<Copy> copies, bool last_word_last) {
  if (copies.empty()) return;
  Stream& stream = *resources_->stream;
  Copy& last = copies.back();
  if (last_word_last && (copies.size() > 1 || last.size > 8)) {
    const std::uint64_t body = last.size - std::min<std::uint64_t>(last.size, 8);
    const Copy word{last.to + body, last.from + body, last.size - body};
    last.size = body;
    stream.copy(copies.first(copies.size() - (body == 0 ? 1 : 0)));
    stream.copy({&word, 1});
  } else {
    stream.copy(copies);
  }
  stream.wait();
}

bool Copier::upload(std::span<const Copy> copies, const HostCopy& host) {
  Stream& stream = *resources_->stream;
  SlotCutter cutter(copies);
  std::array<SlotLoad, 2> loads;
  bool succeeded = true;
  for (std::size_t turn = 0; succeeded && cutter.has_more(); turn ^= 1) {
    SlotLoad& load = loads[turn];
    if (load.moved) load.moved->wait();
    cutter.cut(slot(turn), load);
    succeeded = host(load.in);
    if (succeeded) stream.copy(load.out);
    if (cutter.has_more()) load.moved = stream.mark();
  }
  stream.wait();
  return succeeded;
}

bool Copier::download(std::span<const Copy> copies, const HostCopy& host) {
  Stream& stream = *resources_->stream;
  SlotCutter cutter(copies);
  std::array<SlotLoad, 2> loads;
  const auto fill = [&](std::size_t turn) {
    loads[turn].moved.reset();
    if (!cutter.has_more()) return;
    cutter.cut(slot(turn), loads[turn]);
    stream.copy(loads[turn].in);
    loads[turn].moved = stream.mark();
  };
  fill(0);
  for (std::size_t turn = 0; loads[turn].moved; turn ^= 1) {
    fill(turn ^ 1);
    loads[turn].moved->wait();
    if (host(loads[turn].out)) continue;
    stream.wait();
    return false;
  }
  return true;
}

bool copy_on_host(std::span<const Copy> copies) {
  for (const auto& [to, from, size] : copies) copy_last_byte_last(to, from, size);
  return true;
}

void copy_anywhere(std::span<Copy> copies) {
  Placements placements;
  while (!copies.empty()) {
    const Copy first = copies.front();
    const auto differs = [&](const Copy& copy) {
      return tag_of(copy.to) != tag_of(first.to) || tag_of(copy.from) != tag_of(first.from);
    };
    const std::span alike(copies.begin(), std::ranges::find_if(copies, differs));
    copies = copies.subspan(alike.size());

    const bool uploads = on_accelerator(first.to);
    if (!uploads && !on_accelerator(first.from)) {
      copy_on_host(alike);
      continue;
    }
    Accelerator& mover = accelerator_at(uploads ? first.to : first.from);
    const auto is_pinned = [&](const Copy& copy) {
      const std::byte* other = uploads ? copy.from : copy.to;
      if (on_accelerator(other)) return true;
      const Placement place = placements.find(untagged(other), copy.size);
      return place.kind == Placement::pinned && place.number == mover.number;
    };
    Copier copier(mover);
    if (std::ranges::all_of(alike, is_pinned)) {
      copier.copy(alike, false);
    } else if (uploads) {
      copier.upload(alike, copy_on_host);
    } else {
      copier.download(alike, copy_on_host);
    }
  }
}

}  // namespace softub
