// What the transfer engine does for each request of a batch. Python decides everything else.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <climits>
#include <deque>

#include "bindings/collector.hpp"
#include "device/direct/lease.hpp"
#include "device/queues/jetty.hpp"

namespace softub::python {
namespace {

// A start and a length.
using AddressRange = std::pair<std::uint64_t, std::uint64_t>;
// The import of each of the peer's ranges that a batch uses.
using BatchImports = std::map<std::size_t, nb::pointer_and_handle<Remote>>;

// Sorted, and apart.
struct AddressRanges {
  // The one that holds all of `wanted`. It tries `guess` first.
  std::optional<std::size_t> find(AddressRange wanted, std::size_t guess) const {
    const auto holds = [&](std::size_t index) {
      if (index >= all.size()) return false;
      const auto [start, length] = all[index];
      return wanted.first - start <= length && wanted.second <= length - (wanted.first - start);
    };
    if (holds(guess)) return guess;
    const std::size_t index =
        std::ranges::upper_bound(all, wanted.first, {}, &AddressRange::first) - all.begin() - 1;
    return holds(index) ? std::optional(index) : std::nullopt;
  }

  std::vector<AddressRange> all;
};

struct BatchPiece {
  std::byte* data() const { return reinterpret_cast<std::byte*>(local); }

  // Cuts off its first `most` bytes, or all.
  BatchPiece take(std::uint64_t most) {
    const BatchPiece head{local, remote, std::min(length, most), range};
    local += head.length;
    remote += head.length;
    length -= head.length;
    return head;
  }

  std::uint64_t local = 0;
  // An address of the peer's. Once placed, an offset in that `range`.
  std::uint64_t remote = 0;
  std::uint64_t length = 0;
  std::size_t range = 0;
};

std::uint64_t unsigned_item(const nb::tuple& numbers, std::size_t index) {
  const nb::object number = nb::steal(PyNumber_Index(PyTuple_GET_ITEM(numbers.ptr(), index)));
  const std::uint64_t value = number ? PyLong_AsUnsignedLong(number.ptr()) : UINT64_MAX;
  if (value == UINT64_MAX && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

// Requests by raw address. The caller vouches for the local ones, and uses it from one thread.
struct Batch {
  Batch() = default;
  Batch(const nb::tuple& local, const nb::tuple& remote, const nb::tuple& lengths) {
    const std::size_t count = std::min({local.size(), remote.size(), lengths.size()});
    for (std::size_t i = 0; i < count; ++i) {
      const BatchPiece piece{unsigned_item(local, i), unsigned_item(remote, i),
                             unsigned_item(lengths, i)};
      if (piece.length != 0) pieces.push_back(piece);
    }
  }

  std::uint64_t bytes() const {
    std::uint64_t sum = 0;
    for (const BatchPiece& piece : pieces) sum += piece.length;
    return sum;
  }

  // The local or remote ends that lie in no one of `ranges`.
  std::vector<AddressRange> strays(const AddressRanges& ranges, bool remote) const {
    std::vector<AddressRange> found;
    std::size_t last = 0;
    for (const BatchPiece& piece : pieces) {
      const AddressRange end{remote ? piece.remote : piece.local, piece.length};
      if (const auto index = ranges.find(end, last)) {
        last = *index;
      } else {
        found.push_back(end);
      }
    }
    return found;
  }

  // The same requests as offsets in the peer's `ranges`, with neighbours joined, if all fit.
  std::optional<Batch> place(const AddressRanges& ranges) const {
    Batch placed;
    BatchPiece* last = nullptr;
    for (BatchPiece piece : pieces) {
      const auto index = ranges.find({piece.remote, piece.length}, last ? last->range : 0);
      if (!index) return std::nullopt;
      piece.range = *index;
      piece.remote -= ranges.all[*index].first;
      if (last != nullptr && last->range == piece.range &&
          last->local + last->length == piece.local &&
          last->remote + last->length == piece.remote) {
        last->length += piece.length;
      } else {
        last = &placed.pieces.emplace_back(piece);
      }
    }
    return placed;
  }

  std::set<std::size_t> ranges() const {
    std::set<std::size_t> used;
    std::size_t last = SIZE_MAX;
    for (const BatchPiece& piece : pieces) {
      if (piece.range != last) used.insert(last = piece.range);
    }
    return used;
  }

  BatchPiece take(std::uint64_t most) {
    const BatchPiece head = pieces.front().take(most);
    if (pieces.front().length == 0) pieces.pop_front();
    return head;
  }

  // Takes slices from its front, and gives them to `hands` batches in turn, `most` to each.
  std::vector<Batch> deal(std::size_t hands, std::size_t most, std::uint64_t slice) {
    std::vector<Batch> dealt;
    for (std::size_t n = 0; n < hands * most && !pieces.empty(); ++n) {
      if (n < hands) dealt.emplace_back();
      dealt[n % hands].pieces.push_back(take(slice));
    }
    return dealt;
  }

  // Copies from its front with this thread, and drops what is done, until it has moved `most`
  // bytes. False if it came to a request that only a Jetty can carry out or explain.
  bool copy(const BatchImports& imports, bool writing, std::uint64_t most) {
    std::map<std::size_t, std::pair<std::shared_ptr<Lease>, std::uint64_t>> leases;
    for (const auto& [range, import] : imports) {
      const Remote& remote = *import.p;
      if (!remote.lease || remote.device->injector().active()) return false;
      leases[range] = {remote.lease, remote.address};
    }
    const std::uint64_t total = bytes();
    const ReleaseGil unlocked(total >= long_copy || pieces.size() > 64);
    std::vector<iovec> here;
    std::vector<iovec> there;
    for (std::uint64_t moved = 0; !pieces.empty() && moved < most;) {
      const std::size_t range = pieces.front().range;
      const auto& [lease, base] = leases.at(range);
      here.clear();
      there.clear();
      std::uint64_t size = 0;
      for (const BatchPiece& piece : pieces) {
        if (piece.range != range || size == Lease::chunk || here.size() == IOV_MAX) break;
        const std::uint64_t length = std::min(piece.length, Lease::chunk - size);
        here.push_back({piece.data(), length});
        there.push_back({reinterpret_cast<void*>(base + piece.remote), length});
        size += length;
      }
      if (!lease->copy_many(writing, here, there, total)) return false;
      for (const iovec& done : here) take(done.iov_len);
      moved += size;
    }
    return true;
  }

  std::deque<BatchPiece> pieces;
};

// A Jetty that carries one placed batch at a time, for one thread at a time.
class BatchJetty {
 public:
  BatchJetty(const DeviceHandle& handle, std::uint32_t depth)
      : device_(handle.device), completions_(make_fork_safe<CompletionQueue>(*device_, depth)) {
    const Guard guard = device_->lock();
    // ROL keeps to one channel. Where there are several, ROI spreads over them.
    const Mode mode = device_->driver().channels() == 1 ? Mode::rol : Mode::roi;
    const Jetty::Options options{.id = device_->fresh_id(), .depth = depth, .mode = mode};
    jetty_ = make_fork_safe<Jetty>(*device_, options, completions_);
  }
  BatchJetty(const BatchJetty&) = delete;
  BatchJetty& operator=(const BatchJetty&) = delete;
  ~BatchJetty() { close(); }

  // Takes all of `batch`, and starts it.
  void post(Batch& batch, const BatchImports& imports, bool writing) {
    for (const auto& [range, import] : imports) imports_[range] = nb::borrow(import.h);
    for (const BatchPiece& piece : batch.pieces) {
      const ByteView local(piece.data(), piece.length);
      if (is_cached(local)) pages_.push_back(pin_cached(local, !writing));
    }
    posted_ = std::exchange(batch.pieces, {});

    Guard guard = device_->lock();
    for (const BatchPiece& piece : posted_) {
      const Remote& remote = *imports.at(piece.range).p;
      Work* work = jetty_->closed() ? nullptr : jetty_->prepare();
      if (work == nullptr) throw Error(Error::limit, "the batch does not fit in its Jetty");
      work->target = remote.open_target();
      work->header = {.opcode = writing ? Opcode::write : Opcode::read,
                      .order = Order::none,
                      .has_token = true,
                      .token_id = remote.id,
                      .token_value = remote.token_value,
                      .address = remote.address + piece.remote};
      work->length = piece.length;
      work->local = Buffers(piece.data(), piece.length);
      work->tag = reinterpret_cast<std::uintptr_t>(&piece);
      jetty_->post(*work);
    }
    guard.unlock();
    const ReleaseGil unlocked;
    Guard again = device_->lock();
    jetty_->ring(again);
  }

  // False if some are still running after `seconds`.
  bool wait(double seconds) {
    return wait_interruptibly(*device_, seconds, [&](Guard& guard, Instant until) {
      return device_->wait(guard, [&] { return completions_->size() == posted_.size(); }, until);
    });
  }

  // After wait(): adds the requests that failed to `failed`, and returns the first's Completion.
  Typed<"softub._core._completion.Completion | None", nb::object> collect(Batch& failed) {
    std::optional<Completion> first;
    {
      const Guard guard = device_->lock();
      for (Completion done; completions_->take({&done, 1}) != 0;) {
        if (done.status == Status::success) continue;
        failed.pieces.push_back(*reinterpret_cast<const BatchPiece*>(done.tag));
        if (!first) first = done;
      }
    }
    nb::object result = nb::none();
    if (first) {
      const auto& piece = *reinterpret_cast<const BatchPiece*>(first->tag);
      Posted posted{};
      posted.remote = imports_.at(piece.range);
      posted.offset = static_cast<std::int64_t>(piece.remote);
      posted.length = piece.length;
      result = to_python(*first, posted);
    }
    forget();
    return result;
  }

  // Its buffers are never touched again.
  void close() {
    if (Guard guard = device_->lock_anyway()) jetty_->close(guard);
    forget();
  }

 private:
  void forget() {
    posted_.clear();
    pages_.clear();
    imports_.clear();
  }

  std::shared_ptr<Device> device_;
  std::shared_ptr<CompletionQueue> completions_;
  std::shared_ptr<Jetty> jetty_;
  std::deque<BatchPiece> posted_;
  std::map<std::size_t, nb::object> imports_;
  std::vector<std::shared_ptr<void>> pages_;
};

}  // namespace

void bind_batch(nb::module_& m) {
  using Numbers = Typed<"tuple[int, ...]", nb::tuple>;
  nb::class_<AddressRanges>(m, "AddressRanges").def(nb::init<std::vector<AddressRange>>());
  nb::class_<Batch>(m, "Batch")
      .def(nb::init<const Numbers&, const Numbers&, const Numbers&>())
      .def("__len__", [](const Batch& self) { return self.pieces.size(); })
      .def_prop_ro("nbytes", &Batch::bytes)
      .def("strays", &Batch::strays, "ranges"_a, "remote"_a)
      .def("place", &Batch::place)
      .def("ranges", &Batch::ranges)
      .def("deal", &Batch::deal)
      .def("copy", &Batch::copy)
      .def("extend", [](Batch& self, const Batch& more) {
        self.pieces.insert(self.pieces.end(), more.pieces.begin(), more.pieces.end());
      });
  nb::class_<BatchJetty>(m, "BatchJetty")
      .def(nb::init<const DeviceHandle&, std::uint32_t>())
      .def("post", &BatchJetty::post)
      .def("wait", &BatchJetty::wait)
      .def("collect", &BatchJetty::collect)
      .def("close", &BatchJetty::close);
}

}  // namespace softub::python
