#include "protocol/coherence/cache.hpp"

#include "protocol/coherence/diff.hpp"
#include "protocol/packet/crc.hpp"

namespace softub {

Span Cache::pages_of(Span span) const {
  span = span & span_;
  if (span.empty()) return {};
  const std::uint64_t before = (span.address - origin_) % page_;
  const std::uint64_t after = (origin_ - span.end()) % page_;
  return Span::between(span.address - std::min(before, span.address), span.end() + after) & span_;
}

Span Cache::first_piece(Span span) const {
  return span & Span{span.address, max_piece - (span.address - origin_) % page_};
}

void Cache::want(Span span, bool writing, bool backward) {
  if (is_leaving()) return;
  std::vector<Span> pieces;
  for (const Span lacking : (writing ? writable_ : present_).gaps_in(pages_of(span))) {
    for (Span left : asked_.gaps_in(lacking)) {
      while (!left.empty()) {
        pieces.push_back(first_piece(left));
        left = Span::between(pieces.back().end(), left.end());
      }
    }
  }
  if (backward) std::ranges::reverse(pieces);
  for (const Span piece : pieces) acquire(piece, writing);
}

void Cache::acquire(Span piece, bool writing) {
  Notice notice{
      .kind = Notice::acquire, .right = writing ? Notice::write : Notice::read, .span = piece};
  if (present_.contains(piece)) {
    notice.has_crc = 1;
    notice.crc = crc32(0, {pages_.contents(piece.address), piece.size});
  }
  asked_.add(piece);
  if (writing) asked_to_write_.add(piece);
  outlet_.send(encode(notice));
}

bool Cache::receive(ByteView message) {
  const std::optional<Notice> notice = take_notice(message);
  if (!notice) return false;
  switch (notice->kind) {
    case Notice::ping:
      return true;
    case Notice::grant:
    case Notice::poisoned:
      return is_leaving() || on_grant(*notice, message);
    case Notice::recall:
      if (notice->right == Notice::none) must_drop_.add(present_, pages_of(notice->span));
      if (notice->right == Notice::read) must_clean_.add(writable_, pages_of(notice->span));
      return true;
    case Notice::revoked:
    case Notice::share:
    case Notice::obstructed:
      if (dismissal_ != Notice::revoked) dismissal_ = notice->kind;
      leave();
      return true;
    default:
      return false;
  }
}

bool Cache::on_grant(const Notice& notice, ByteView data) {
  const Span span = notice.span;
  const bool writing = notice.right == Notice::write;
  const bool poisoned = notice.kind == Notice::poisoned;
  if (span.empty() || span.size > max_piece || pages_of(span) != span ||
      !(writing ? asked_to_write_ : asked_).contains(span) ||
      !(poisoned ||
        (data.empty() ? writing && present_.contains(span) : data.size() == span.size))) {
    return false;
  }
  asked_.remove(span);
  asked_to_write_.remove(span);
  if (poisoned) {
    for (const Span gap : present_.gaps_in(span)) to_drop_.remove(gap);
    pages_.on_answer(span, true);
    return true;
  }
  if (writing) {
    const std::byte* bytes = data.empty() ? pages_.contents(span.address) : data.data();
    std::memcpy(pages_.twin(span, true), bytes, span.size);
    writable_.add(span);
  }
  if (data.empty()) {
    pages_.protect(span, false);
  } else {
    for (const Span stale : present_.runs_in(span)) pages_.drop(stale);
    present_.add(span);
    pages_.fill(span, data.data(), writing);
  }
  pages_.on_answer(span, false);
  return true;
}

void Cache::give_up(Span span, Notice::Right keep) {
  span = pages_of(span);
  if (keep != Notice::none) return to_clean_.add(writable_, span);
  to_drop_.add(present_, span);
  // Their bytes may have left the Home already.
  to_drop_.add(asked_, span);
}

std::uint64_t Cache::evict(Span span) {
  const std::uint64_t before = present_.size();
  for (const Span run : present_.runs_in(pages_of(span))) {
    for (const Span free : asked_.gaps_in(run)) {
      const bool is_whole = !pages_.is_needed(free);
      for (Span left = free, part; !left.empty(); left = Span::between(part.end(), left.end())) {
        part = is_whole ? left : pages_of({left.address, 1});
        if (is_whole || !pages_.is_needed(part)) release(part, Notice::none);
      }
    }
  }
  return before - present_.size();
}

void Cache::leave() {
  if (is_leaving()) return;
  state_ = State::leaving;
  asked_ = asked_to_write_ = to_drop_ = {};
  to_drop_.add(present_, span_);
}

bool Cache::abandon() {
  bool loses_stores = false;
  for (const Span run : writable_.runs_in(span_)) {
    pages_.protect(run, true);
    loses_stores |=
        std::memcmp(pages_.contents(run.address), pages_.twin(run, false), run.size) != 0;
    pages_.drop_twin(run);
  }
  for (const Span run : present_.runs_in(span_)) pages_.drop(run);
  present_ = writable_ = asked_ = asked_to_write_ = {};
  must_clean_ = must_drop_ = to_clean_ = to_drop_ = {};
  state_ = State::gone;
  return loses_stores;
}

bool Cache::proceed() {
  bool is_put_off = work_off(must_drop_, Notice::none, true);
  is_put_off |= work_off(must_clean_, Notice::read, true);
  is_put_off |= work_off(to_drop_, Notice::none, false);
  is_put_off |= work_off(to_clean_, Notice::read, false);
  if (state_ == State::leaving && present_.empty()) {
    state_ = State::gone;
    outlet_.send(encode({.kind = Notice::leave}));
  }
  return is_put_off;
}

bool Cache::work_off(SpanSet& due, Notice::Right keep, bool is_recalled) {
  bool is_put_off = false;
  for (Span left = span_, run; !(run = due.first_in(left)).empty();
       left = Span::between(run.end(), left.end())) {
    if (!is_recalled) {
      const Span free = asked_.first_gap_in(run);
      if (free.empty()) continue;
      run = free;
    }
    if (const Span dirty = writable_.first_in(run); !dirty.empty()) {
      if (!outlet_.has_room()) break;
      run = run & Span::between(run.address, first_piece(dirty).end());
    }
    if (pages_.is_needed(run)) {
      is_put_off = true;
    } else {
      release(run, keep);
    }
  }
  return is_put_off;
}

// Nothing is sent before the node has lost the right, since another may have it a moment later.
void Cache::release(Span span, Notice::Right keep) {
  const std::vector<Span> dirty = writable_.runs_in(span);
  std::vector<Bytes> messages;
  thread_local std::vector<std::byte> diff;
  for (const Span run : dirty) {
    pages_.protect(run, true);
    for (Span left = run, piece; !left.empty(); left = Span::between(piece.end(), left.end())) {
      piece = first_piece(left);
      const ByteView now(pages_.contents(piece.address), piece.size);
      bytes_written_ += make_diff(now, pages_.twin(piece, false), diff);
      messages.push_back(encode({.kind = Notice::release, .right = keep, .span = piece}, diff));
    }
    pages_.drop_twin(run);
  }
  for (SpanSet* set : {&writable_, &must_clean_, &to_clean_}) set->remove(span);
  if (keep == Notice::none) {
    pages_.drop(span);
    for (SpanSet* set : {&present_, &must_drop_, &to_drop_}) set->remove(span);
    if (dirty != std::vector{span})
      messages.push_back(encode({.kind = Notice::release, .span = span}));
  }
  for (Bytes& message : messages) outlet_.send(std::move(message));
}

}  // namespace softub
