#include "device/memory/holds.hpp"

#include "device/queues/jetty.hpp"
#include "protocol/transaction/execution.hpp"

namespace softub {
namespace {

constexpr std::size_t max_hold_records = 16384;
constexpr std::size_t max_enrolled = 65536;
constexpr std::size_t max_exempt = 4096;
// How long a record outlasts the last question about it, at least.
constexpr Duration hold_record_life = 5s;

bool shows_exit(Loss loss) {
  return loss == Loss::exited || loss == Loss::unreachable || loss == Loss::closed ||
         loss == Loss::unknown_device || loss == Loss::not_in_fabric;
}

bool changes_memory(const Work& work, Eid home, Span span) {
  const TransactionHeader& header = work.header;
  return work.target && work.target->eid == home && !is_question(header) &&
         (is_write(header.opcode) || is_atomic(header.opcode)) &&
         span.overlaps({header.address, work.length});
}

}  // namespace

Holds::Holds(Device& device) : device_(device) {}

Holds::~Holds() { device_.tasks().cancel(*this); }

Response Holds::answer(Eid source, const TransactionHeader& header, ByteView operands,
                       Bytes& result) {
  Question question;
  if (operands.size() != sizeof question) return unsupported;
  std::memcpy(&question, operands.data(), sizeof question);
  if (question.request > static_cast<std::uint64_t>(Request::enrol)) return unsupported;
  const auto request = static_cast<Request>(question.request);
  const auto grant = device_.segments().find(header.token_id, header.token_value, header.address);
  if (request != Request::probe && !(grant && (grant->rights & may_atomic) != 0)) return aborted;
  const Span granted = grant ? Span{grant->base, grant->size} : Span{};

  Answer answer = Answer::no_news;
  switch (request) {
    case Request::probe:
      if (!own.contains(question.hold)) answer = Answer::released;
      break;
    case Request::judge:
      answer = judge(question.holder, question.hold);
      break;
    case Request::bar:
      if (question.holder == Eid{}) return unsupported;
      answer = bar(question.holder, question.hold, granted);
      break;
    case Request::release:
      // The record stays, so that a bar which was asked for earlier and comes late does nothing.
      if (Record* record = find_or_add({source, question.hold})) {
        release({source, question.hold}, *record);
      }
      break;
    case Request::exempt:
      if (!granted.contains(question.span)) return aborted;
      exempt(source, question.span);
      break;
    case Request::enrol:
      enrol(source, question.hold);
      break;
  }
  const std::array<Answer, question_width> old_value{answer};
  result = Bytes(std::as_bytes(std::span(old_value)));
  return {};
}

Holds::Answer Holds::judge(Eid holder, std::uint64_t hold) {
  if (holder == Eid{}) {
    const auto found = enrolled_.find(hold);
    if (found == enrolled_.end()) return Answer::no_news;
    holder = found->second;
  }
  const Record* record = find_or_add({holder, hold});
  return record != nullptr ? record->state : Answer::no_news;
}

Holds::Answer Holds::bar(Eid holder, std::uint64_t hold, Span span) {
  Record* record = find_or_add({holder, hold});
  if (record == nullptr) return Answer::no_news;
  if (record->state == Answer::released) return Answer::released;
  if (std::ranges::count(record->barred, span) == 0) record->barred.push_back(span);
  const bool is_known =
      !device_.endpoint().profile.managed || record->cna != 0 || record->state == Answer::exited;
  return enforce(holder) && is_known ? Answer::barred : Answer::no_news;
}

void Holds::exempt(Eid holder, Span span) {
  const auto bar = device_.endpoint().bars.by_eid.find(holder);
  if (bar == device_.endpoint().bars.by_eid.end()) return;
  std::vector<Span>& spans = bar->second.exempt;
  if (spans.size() >= max_exempt) spans.clear();  // the holder asks again for those it needs
  if (std::ranges::count(spans, span) == 0) spans.push_back(span);
}

void Holds::enrol(Eid holder, std::uint64_t hold) {
  if (enrolled_.insert_or_assign(hold, holder).second) enrolled_order_.push_back(hold);
  if (enrolled_.size() > max_enrolled) enrolled_.erase(enrolled_order_.pop_front());
}

// Each use of a record asks for a probe, if it could tell anything.
Holds::Record* Holds::find_or_add(const Key& key) {
  if (records_.size() >= max_hold_records && !records_.contains(key)) return nullptr;
  Record& record = records_[key];
  record.used = device_.driver().now();
  if (!record.jetty) {
    record.next_probe = record.used;
    device_.tasks().schedule(*this);
  }
  return &record;
}

void Holds::release(const Key& key, Record& record) {
  record.state = Answer::released;
  if (!std::exchange(record.barred, {}).empty()) enforce(key.first);
}

bool Holds::enforce(Eid holder) {
  std::map<Eid, Bar>& bars = device_.endpoint().bars.by_eid;
  Bar& bar = bars[holder];
  bar.spans.clear();
  for (auto next = records_.lower_bound({holder, 0});
       next != records_.end() && next->first.first == holder; ++next) {
    const Record& record = next->second;
    bar.spans.insert(bar.spans.end(), record.barred.begin(), record.barred.end());
    if (record.cna != 0 && !record.barred.empty()) bar.cna = record.cna;
  }
  const bool is_idle =
      device_.driver().bar_leases(holder, bar) && !device_.coherence().has_writer(holder, bar);
  if (bar.spans.empty()) bars.erase(holder);
  return is_idle;
}

void Holds::on_new_channel(Eid source, Address cna) {
  if (!device_.endpoint().profile.managed) return;
  for (auto& [key, record] : records_) {
    if (record.state == Answer::exited && (key.first == source || record.cna == cna)) {
      release(key, record);
    }
  }
}

void Holds::advance(Guard& guard) {
  if (device_.closed()) return;
  for (Completion done; completions_ && completions_->take({&done, 1}) != 0;) {
    conclude(guard, done);
  }
  const Instant now = device_.driver().now();
  for (auto next = records_.begin(); next != records_.end();) {
    const auto current = next++;
    auto& [key, record] = *current;
    const bool is_open = record.state == Answer::no_news;
    if (is_open && !record.jetty && is_due(record.next_probe, now)) probe(guard, key, record);
    if (is_open && record.cna == 0 && record.target && device_.endpoint().profile.managed &&
        device_.driver().resolve(*record.target) && record.target->loss == Loss::none) {
      record.cna = record.target->routes.front().address;
      if (!record.barred.empty()) enforce(key.first);
    }
    if (record.jetty) continue;
    if (is_open && record.next_probe) {
      device_.tasks().park(*this, *record.next_probe);
    } else if (now < expiry(record)) {
      device_.tasks().park(*this, expiry(record));
    } else {
      release(key, record);
      records_.erase(current);
    }
  }
}

// The bar on a holder that has exited outlasts the packets that it left in the network.
Instant Holds::expiry(const Record& record) const {
  const Duration grace = device_.endpoint().profile.timeout;
  return record.used +
         (record.state == Answer::no_news ? hold_record_life : std::max(grace, hold_record_life));
}

// Each has a Jetty of its own, so that a silent holder delays no other.
void Holds::probe(Guard& guard, const Key& key, Record& record) {
  if (device_.jetties().size() >= max_queues) {
    record.next_probe = device_.driver().now() + device_.endpoint().profile.retry_interval();
    return;
  }
  if (!completions_) {
    completions_ = std::make_shared<CompletionQueue>(device_, max_hold_records);
    completions_->listener = this;
  }
  if (!record.target) record.target = std::make_shared<Target>(key.first);
  record.next_probe.reset();
  record.jetty = std::make_shared<Jetty>(
      device_, Jetty::Options{.id = device_.fresh_id(), .depth = 1, .injectable = false},
      completions_);
  probing_[record.jetty->id()] = key;

  const Question question{.request = static_cast<std::uint64_t>(Request::probe),
                          .hold = key.second};
  Work& work = *record.jetty->prepare();
  work.target = record.target;
  work.header = {.opcode = Opcode::atomic_load, .has_function = true, .function = ask_function};
  work.length = question_width;
  work.own = Bytes(std::as_bytes(std::span(&question, 1)));
  work.local = Buffers(reinterpret_cast<std::byte*>(record.reply.data()), question_width);
  record.jetty->post(work);
  record.jetty->advance(guard);
}

void Holds::conclude(Guard& guard, const Completion& completion) {
  const Key key = probing_.extract(completion.local_id).mapped();
  Record& record = records_.at(key);
  std::exchange(record.jetty, {})->close(guard);
  if (record.state != Answer::no_news) return;
  if (shows_exit(completion.loss)) {
    record.state = Answer::exited;
  } else if (completion.status == Status::success && Answer{record.reply[0]} == Answer::released) {
    release(key, record);
  } else if (!record.barred.empty()) {
    // Nobody may ask again, and the bar must end when the hold does.
    record.next_probe = device_.driver().now() + device_.endpoint().profile.retry_interval();
  }
  record.used = device_.driver().now();
}

void Holds::drain(Guard& guard, Eid home, Span span) {
  const auto find_started = [&](bool fail_the_rest) {
    std::set<const Work*> found;
    for (const auto& [id, jetty] : device_.jetties()) {
      for (Work* work : jetty->unfinished()) {
        if (!changes_memory(*work, home, span)) continue;
        if (work->queue != nullptr) {
          found.insert(work);
        } else if (fail_the_rest) {
          work->status = Status::access_denied;
          work->loss = Loss::barred;
        }
      }
    }
    return found;
  };
  std::set<const Work*> left = find_started(true);
  const auto is_drained = [&] {
    const std::set<const Work*> started = find_started(false);
    std::erase_if(left, [&](const Work* work) { return !started.contains(work); });
    return left.empty();
  };
  // A request fails by itself once its peer has been silent for the device's timeout.
  while (!device_.wait(guard, is_drained, device_.driver().now() + 2ms)) {
  }
}

}  // namespace softub
