#include "carriers/capture/capture_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <system_error>

namespace softub {
namespace {
namespace pcapng {

constexpr std::size_t max_waiting = 32 << 20;
constexpr std::size_t virtual_batch = 1 << 20;
// Between two writes, so that they are few. It is about what a killed process loses.
constexpr auto rest = 2ms;
// For another writer, which may have been stopped while it held the lock.
constexpr Duration max_wait = 5s;

enum BlockType : std::uint32_t { interface = 1, statistics = 5, packet = 6, section = 0x0A0D0D0A };
enum Option : std::uint16_t {
  comment = 1,
  if_name = 2,
  if_description = 3,
  if_tsresol = 9,
  epb_flags = 2,
  isb_osdrop = 7,
};
// Where the comment's text begins in the section header.
constexpr std::size_t totals_at = 28;

template <typename T>
ByteView bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}
ByteView text_of(const std::string& text) { return std::as_bytes(std::span(text)); }

std::uint32_t word_at(ByteView blocks, std::size_t offset) {
  std::uint32_t word = 0;
  std::memcpy(&word, &blocks[offset], sizeof word);
  return word;
}

// Appends one block, which is whole after end().
class Block {
 public:
  Block(std::vector<std::byte>& out, BlockType type) : out_(out), start_(out.size()) {
    words({type, 0});
  }
  Block& bytes(ByteView more) {
    out_.resize(out_.size() + more.size());
    copy_to(more, std::span(out_).last(more.size()).data());
    return *this;
  }
  Block& words(std::initializer_list<std::uint32_t> more) {
    return bytes(std::as_bytes(std::span(more)));
  }
  Block& time(std::uint64_t ticks) {
    return words({static_cast<std::uint32_t>(ticks >> 32), static_cast<std::uint32_t>(ticks)});
  }
  Block& option(Option code, ByteView value) {
    pad();
    return words({code | static_cast<std::uint32_t>(value.size()) << 16}).bytes(value);
  }
  void end() {
    pad();
    const std::uint32_t size = out_.size() + 8 - start_;
    words({0, size});
    std::memcpy(&out_[start_ + 4], &size, sizeof size);
  }

 private:
  void pad() { out_.resize(out_.size() + -out_.size() % 4); }

  std::vector<std::byte>& out_;
  std::size_t start_;
};

// Its size never changes.
std::vector<std::byte> section_header(const CaptureTotals& totals) {
  std::string text(160, '\0');
  text.resize(std::snprintf(text.data(), text.size(),
                            "softub capture 1: interfaces=%-10" PRIu64 " packets=%-20" PRIu64
                            " dropped=%-20" PRIu64 " bytes=%-20" PRIu64 " full=%d",
                            totals.interfaces, totals.packets, totals.dropped, totals.bytes,
                            totals.full ? 1 : 0));
  std::vector<std::byte> out;
  Block(out, section)
      .words({0x1A2B3C4D, 1, UINT32_MAX, UINT32_MAX})
      .option(comment, text_of(text))
      .end();
  return out;
}

[[noreturn]] void fail(int error) {
  throw std::invalid_argument(std::generic_category().message(error));
}

Fd open_private(const std::string& path, int flags) {
  Fd file(::open(path.c_str(), flags | O_RDWR | O_CLOEXEC | O_NOCTTY, 0600));
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) fail(errno);
  if (!S_ISREG(status.st_mode)) throw std::invalid_argument("it is not a regular file");
  if (status.st_uid != geteuid()) throw std::invalid_argument("it is another user's file");
  return file;
}

// The file, locked, with its totals read and nothing after its last whole block.
class Turn {
 public:
  explicit Turn(const Fd& file) : lock_(&file) {
    const Instant deadline = monotonic_now() + max_wait;
    while (flock(fd(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK) fail(errno);
      if (deadline < monotonic_now()) throw std::invalid_argument("another process has it locked");
      std::this_thread::sleep_for(1ms);
    }
    const auto size = static_cast<std::uint64_t>(lseek(fd(), 0, SEEK_END));
    if (size == 0) {
      totals.bytes = section_header({}).size();
      commit();
    } else if (!read_totals() || size < totals.bytes) {
      throw std::invalid_argument("it holds something that this softub cannot add a capture to");
    } else if (size > totals.bytes) {
      trim();
    }
  }

  void append(ByteView blocks) {
    write_at(totals.bytes, blocks);
    totals.bytes += blocks.size();
  }
  void commit() const { write_at(0, section_header(totals)); }

  CaptureTotals totals;

 private:
  struct Unlock {
    void operator()(const Fd* file) const { flock(file->get(), LOCK_UN); }
  };

  int fd() const { return lock_->get(); }
  void trim() const {
    if (ftruncate(fd(), static_cast<off_t>(totals.bytes)) != 0) fail(errno);
  }

  bool read_totals() {
    std::string header(section_header({}).size(), '\0');
    int full = 0;
    if (pread(fd(), header.data(), header.size(), 0) != std::ssize(header)) return false;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): it is remade and compared.
    std::sscanf(&header[totals_at],
                "softub capture 1: interfaces=%" SCNu64 " packets=%" SCNu64 " dropped=%" SCNu64
                " bytes=%" SCNu64 " full=%d",
                &totals.interfaces, &totals.packets, &totals.dropped, &totals.bytes, &full);
    totals.full = full != 0;
    return totals.bytes >= header.size() &&
           std::ranges::equal(text_of(header), section_header(totals));
  }

  void write_at(std::uint64_t offset, ByteView bytes) const {
    while (!bytes.empty()) {
      const ssize_t done = pwrite(fd(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (done < 0) {
        const int error = errno;
        trim();
        fail(error);
      }
      bytes = bytes.subspan(done);
      offset += done;
    }
  }

  std::unique_ptr<const Fd, Unlock> lock_;
};

}  // namespace pcapng
}  // namespace

std::uint64_t wall_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::shared_ptr<CaptureFile> CaptureFile::open(const std::string& path, const CaptureLimits& limits,
                                               Pace pace, LinkType type,
                                               const std::vector<Interface>& interfaces) {
  auto file = make_fork_safe<CaptureFile>(pcapng::open_private(path, O_CREAT), limits, pace);
  file->describe(type, interfaces);
  if (pace == Pace::live) {
    file->thread_ = start_thread("softub-capture", [self = file.get()] { self->keep_writing(); });
  }
  // Many a program exits with its devices open.
  using Weak = std::weak_ptr<CaptureFile>;
  on_exit(
      [](int /*status*/, void* argument) {
        const auto left = std::unique_ptr<Weak>(static_cast<Weak*>(argument))->lock();
        if (left && !left->stamp_.inherited()) left->flush();
      },
      new Weak(file));
  return file;
}

CaptureTotals CaptureFile::totals(const std::string& path) {
  const Fd file = pcapng::open_private(path, 0);
  return pcapng::Turn(file).totals;
}

CaptureFile::CaptureFile(Fd file, const CaptureLimits& limits, Pace pace)
    : file_(std::move(file)), limits_(limits), pace_(pace) {
  // Address space only, so that the data path never has to move what waits.
  waiting_.reserve(pcapng::max_waiting);
  batch_.reserve(pcapng::max_waiting);
}

CaptureFile::~CaptureFile() {
  if (thread_.joinable()) {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }
  flush();
  append_drops();
}

void CaptureFile::describe(LinkType type, const std::vector<Interface>& interfaces) {
  constexpr std::uint8_t nanoseconds = 9;
  std::vector<std::byte> blocks;
  for (const Interface& each : interfaces) {
    pcapng::Block(blocks, pcapng::interface)
        .words({type, limits_.snaplen})
        .option(pcapng::if_name, pcapng::text_of(each.name))
        .option(pcapng::if_description, pcapng::text_of(each.description))
        .option(pcapng::if_tsresol, pcapng::bytes_of(nanoseconds))
        .end();
  }
  pcapng::Turn turn(file_);
  // Only now that it is known to be a capture.
  if (fchmod(file_.get(), 0600) != 0) pcapng::fail(errno);
  first_interface_ = turn.totals.interfaces;
  dropped_.resize(interfaces.size());
  full_ = turn.totals.full =
      turn.totals.packets >= limits_.count || turn.totals.bytes + blocks.size() > limits_.size;
  if (!full_) {
    turn.append(blocks);
    turn.totals.interfaces += interfaces.size();
  }
  turn.commit();
}

void CaptureFile::add(const Record& record) {
  constexpr std::size_t most_framing = 48;
  if (full()) return;
  const ByteView head = record.head.first(std::min<size_t>(record.head.size(), limits_.snaplen));
  const ByteView rest =
      record.rest.first(std::min(record.rest.size(), limits_.snaplen - head.size()));
  const std::uint32_t kept = head.size() + rest.size();

  std::unique_lock lock(mutex_);
  const std::size_t before = waiting_.size();
  last_time_ = record.nanoseconds;
  if (before + kept + most_framing > pcapng::max_waiting) {
    ++dropped_[record.interface];
    ++drops_untold_;
    return;
  }
  pcapng::Block(waiting_, pcapng::packet)
      .words({first_interface_ + record.interface})
      .time(record.nanoseconds)
      .words({kept, static_cast<std::uint32_t>(record.size)})
      .bytes(head)
      .bytes(rest)
      .option(pcapng::epb_flags, pcapng::bytes_of(record.flags))
      .end();
  lock.unlock();
  if (pace_ == Pace::live && before == 0) wake_.notify_one();
  if (pace_ == Pace::virtual_time && before >= pcapng::virtual_batch) flush();
}

void CaptureFile::keep_writing() {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
    if (stopping_) return;
    lock.unlock();
    flush();
    std::this_thread::sleep_for(pcapng::rest);
    lock.lock();
  }
}

void CaptureFile::flush() {
  const std::lock_guard writing(writing_);
  {
    const std::lock_guard lock(mutex_);
    std::swap(batch_, waiting_);
    if (batch_.empty() && drops_untold_ == 0) return;
  }
  try {
    pcapng::Turn turn(file_);
    CaptureTotals& totals = turn.totals;
    std::size_t taken = 0;
    std::uint64_t count = 0;
    while (taken < batch_.size() && !full()) {
      const std::uint32_t size = pcapng::word_at(batch_, taken + 4);
      if (totals.packets + count >= limits_.count || totals.bytes + taken + size > limits_.size) {
        full_ = true;
      } else {
        taken += size;
        ++count;
      }
    }
    batch_.resize(taken);
    try {
      turn.append(batch_);
      totals.packets += count;
    } catch (const std::invalid_argument&) {
      // The disk is full, but the totals still have their place.
      count_as_dropped(batch_);
    }
    batch_.clear();
    if (totals.packets >= limits_.count) full_ = true;
    totals.full = totals.full || full();
    {
      const std::lock_guard lock(mutex_);
      totals.dropped += std::exchange(drops_untold_, 0);
    }
    turn.commit();
  } catch (const std::exception&) {
    count_as_dropped(batch_);
    batch_.clear();
  }
}

void CaptureFile::count_as_dropped(ByteView blocks) {
  const std::lock_guard lock(mutex_);
  for (std::size_t at = 0; at < blocks.size(); at += pcapng::word_at(blocks, at + 4)) {
    ++dropped_[pcapng::word_at(blocks, at + 8) - first_interface_];
    ++drops_untold_;
  }
}

// Each interface's, where Wireshark looks for them. They are in the totals whether or not they fit.
void CaptureFile::append_drops() {
  std::vector<std::byte> blocks;
  for (std::uint32_t index = 0; index < dropped_.size(); ++index) {
    if (dropped_[index] == 0) continue;
    pcapng::Block(blocks, pcapng::statistics)
        .words({first_interface_ + index})
        .time(last_time_)
        .option(pcapng::isb_osdrop, pcapng::bytes_of(dropped_[index]))
        .end();
  }
  if (blocks.empty()) return;
  try {
    pcapng::Turn turn(file_);
    if (turn.totals.bytes + blocks.size() > limits_.size) return;
    turn.append(blocks);
    turn.commit();
  } catch (const std::invalid_argument&) {
    return;
  }
}

}  // namespace softub
