#include "device/window/transfers.hpp"

namespace softub {

Transfers::Transfers(Device& device, Layout& layout)
    : device_(device), layout_(layout), answered_(layout.count()) {
  const Guard guard = device.lock();
  completions_ = std::make_shared<CompletionQueue>(device, depth);
  // ROL keeps to one channel. Where there are several, ROI spreads the requests over them.
  const Jetty::Options options{.id = device.fresh_id(),
                               .depth = depth,
                               .mode = device.driver().channels() == 1 ? Mode::rol : Mode::roi};
  jetty_ = std::make_shared<Jetty>(device, options, completions_);
}

void Transfers::close() {
  if (!jetty_) return;
  if (Guard guard = device_.lock_anyway()) {
    jetty_->close(guard);
    jetty_->fence(guard);
    completions_->close();
    jetty_.reset();
  }
  staging_.blank(staging_.all());
}

Work& Transfers::prepare(Opcode opcode, Range range, const Decoder::Descriptor& where) {
  Work& work = *jetty_->prepare();
  work.target = layout_.copy(where.tpg).target;
  work.header = {.opcode = opcode, .order = Order::none, .has_token = true};
  work.header.token_id = where.token_id;
  work.header.token_value = where.token_value;
  work.header.address = where.uba;
  work.length = range.size();
  return work;
}

// A request fails by itself once its peer has been silent for the device's timeout.
void Transfers::wait(Guard& guard) {
  const auto any = [&] { return completions_->size() != 0; };
  while (!device_.wait(guard, any, device_.driver().now() + 1s)) {
  }
}

bool Transfers::settle(const Completion& completion, const Pending& request) {
  if (completion.status == Status::success) {
    answered_[request.tpg / Layout::max_copies] = ++answers_;
    return true;
  }
  // A bar is no fault of that copy's.
  if (completion.loss != Loss::barred &&
      layout_.lose(request.tpg, completion.status == Status::peer_lost)) {
    return false;
  }
  throw WindowFailure(completion.status, completion.loss, completion.opcode != Opcode::read,
                      request.tpg, request.range & layout_.bytes());
}

void Transfers::post_read(Range piece, std::uint32_t slot) {
  const Range wanted = piece & layout_.bytes();
  std::byte* to = staging_.data() + slot * piece_size;
  std::memset(to, 0, wanted.begin - piece.begin);
  std::memset(to + (wanted.end - piece.begin), 0, piece.end - wanted.end);

  auto where = layout_.translate(wanted.begin, 0);
  if (!where) where = layout_.translate(wanted.begin, 1);
  Work& work = prepare(Opcode::read, wanted, *where);
  work.local = Buffers(to + (wanted.begin - piece.begin), wanted.size());
  work.tag = slot;
  reads_[slot] = {piece, where->tpg};
  jetty_->post(work);
}

void Transfers::read(std::span<const Range> pieces, const Arrived& arrived) {
  if (pieces.empty()) return;
  Guard guard = device_.lock();
  std::size_t posted = 0;
  const auto send = [&] {
    jetty_->ring(guard);
    device_.driver().doorbell(true);
  };
  for (; posted < std::min<std::size_t>(pieces.size(), staged_pieces); ++posted) {
    post_read(pieces[posted], posted);
  }
  send();
  for (std::size_t done = 0; done < pieces.size();) {
    wait(guard);
    Completion completion;
    completions_->take({&completion, 1});
    const auto slot = static_cast<std::uint32_t>(completion.tag);
    const Range piece = reads_[slot].range;
    if (!settle(completion, reads_[slot])) {
      post_read(piece, slot);
      send();
      continue;
    }
    guard.unlock();
    arrived(piece, staging_.data() + slot * piece_size);
    if (++done == pieces.size()) return;
    guard = device_.lock();
    if (posted == pieces.size()) continue;
    post_read(pieces[posted++], slot);
    send();
  }
}

void Transfers::write(std::span<const Change> changes, std::byte* source) {
  if (changes.empty()) return;
  std::vector<Pending> requests;
  const auto post = [&](const Change& change, const Decoder::Descriptor& where) {
    std::byte* data = source + change.range.begin;
    Work& work =
        prepare(change.masked() ? Opcode::write_masked : Opcode::write, change.range, where);
    work.local = Buffers(data, change.range.size());
    if (change.masked()) {
      // The mask goes first, with its high byte first.
      work.own = Bytes(change.mask.size() + Change::line);
      std::ranges::reverse_copy(std::as_bytes(std::span(change.mask)), work.own.data());
      std::memcpy(work.own.data() + change.mask.size(), data, Change::line);
    }
    work.tag = requests.size();
    requests.push_back({change.range, where.tpg});
    jetty_->post(work);
  };

  Guard guard = device_.lock();
  for (std::size_t done = 0; !changes.empty() || done < requests.size();) {
    const std::size_t before = requests.size();
    for (; !changes.empty() && requests.size() - done + Layout::max_copies <= depth;
         changes = changes.subspan(1)) {
      for (std::uint32_t copy = 0; copy < Layout::max_copies; ++copy) {
        const auto where = layout_.translate(changes[0].range.begin, copy);
        if (where) post(changes[0], *where);
      }
    }
    if (requests.size() != before) jetty_->ring(guard);
    wait(guard);
    for (Completion completion; completions_->take({&completion, 1}) != 0; ++done) {
      settle(completion, requests[completion.tag]);
    }
  }
}

// A request of no bytes would not do, since the Home checks no token for it.
void Transfers::confirm(Range range, std::uint64_t mark) {
  if (range.empty()) return;
  std::vector<Range> probes;
  for (std::size_t index = layout_.index_at(range.begin); index <= layout_.index_at(range.end - 1);
       ++index) {
    const std::uint64_t first = (layout_.range_of(index) & range).begin;
    if (answered_[index] <= mark) probes.push_back({first, first + 1});
  }
  read(probes, [](Range, const std::byte*) {});
}

}  // namespace softub
