#include "device/window/pages.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

namespace softub {
namespace {

// Older headers lack these.
constexpr int user_mode_only = 1;
constexpr std::uint64_t feature_protect_shared = 1 << 12;
constexpr int populate_read = 22;
constexpr int populate_write = 23;

constexpr int read_write = PROT_READ | PROT_WRITE;

// The kernel's units of work, such as page tables, then start where the window's do.
constexpr std::uint64_t alignment = 2 << 20;

void* map_private(void* at, std::size_t size, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0);
  void* data = mmap(at, size, protection, flags, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, size, MADV_DONTFORK);
  // A huge page would make 511 others present that nobody asked for.
  madvise(data, size, MADV_NOHUGEPAGE);
  return data;
}

// After mlockall(MCL_FUTURE), a new mapping has all its pages at once. One that grows from an
// unlocked page has none.
void* map_blank(void* at, std::size_t size, int protection) {
  void* seed = map_private(nullptr, page_size, protection);
  if (seed == nullptr) return nullptr;
  munlock(seed, page_size);
  madvise(seed, page_size, MADV_DONTNEED);
  const int flags = MREMAP_MAYMOVE | (at != nullptr ? MREMAP_FIXED : 0);
  void* data = mremap(seed, page_size, size, flags, at);
  if (data != MAP_FAILED) return data;
  munmap(seed, page_size);
  return nullptr;
}

// The second needs no spare mapping, and so works in a process that has run out of them.
bool replace_pages(ByteSpan pages, int protection) {
  return map_blank(pages.data(), pages.size(), protection) != nullptr ||
         map_private(pages.data(), pages.size(), protection) != nullptr;
}

uffdio_range range_of(ByteSpan pages) {
  return {reinterpret_cast<std::uintptr_t>(pages.data()), pages.size()};
}

}  // namespace

const std::uint64_t page_size = sysconf(_SC_PAGESIZE);

Area::Area(std::uint64_t size, std::byte* address) : is_borrowed_(address != nullptr) {
  size = page_ceil(size);
  if (is_borrowed_) {
    bytes_ = {address, size};
    checked(blank(all()) ? 0 : -1, "reserving addresses for a window");
    return;
  }
  auto* data = static_cast<std::byte*>(map_blank(nullptr, size + alignment, read_write));
  checked(data != nullptr ? 0 : -1, "reserving addresses for a window");
  const std::uint64_t lead = -reinterpret_cast<std::uintptr_t>(data) % alignment;
  bytes_ = {data + lead, size};
  if (lead != 0) munmap(data, lead);
  munmap(data + lead + size, alignment - lead);
}

Area::~Area() {
  if (!bytes_.empty() && !is_borrowed_) munmap(data(), bytes_.size());
}

void Area::drop(Range pages) const {
  const auto give_back = [&] { return madvise(data() + pages.begin, pages.size(), MADV_DONTNEED); };
  if (give_back() == 0) return;
  // The program has locked them since they were mapped.
  munlock(data(), bytes_.size());
  checked(give_back(), "dropping a window's pages");
}

std::vector<bool> Area::backed(Range pages) const {
  std::vector<unsigned char> states(pages.size() / page_size, 0);
  checked(mincore(data() + pages.begin, pages.size(), states.data()), "looking at a window");
  for (unsigned char& state : states) state &= 1;
  return {states.begin(), states.end()};
}

std::vector<bool> Area::stored_to(Range pages) const {
  constexpr std::uint64_t exclusive = 1ULL << 56;
  std::vector<std::uint64_t> entries(pages.size() / page_size);
  const Fd page_map(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const auto first = reinterpret_cast<std::uintptr_t>(data() + pages.begin) / page_size;
  if (!page_map || pread(page_map.get(), entries.data(), entries.size() * 8, first * 8) < 0) {
    return std::vector<bool>(entries.size());
  }
  for (std::uint64_t& entry : entries) entry &= exclusive;
  return {entries.begin(), entries.end()};
}

bool Area::is_touched() const {
  constexpr std::uint64_t step = 256 << 20;
  for (Range left = all(); !left.empty(); left.begin += step) {
    const std::vector<bool> found = backed(left & Range{0, left.begin + step});
    if (std::ranges::count(found, true) != 0) return true;
  }
  return false;
}

void Area::populate(Range pages, bool writing) const {
  madvise(data() + pages.begin, pages.size(), writing ? populate_write : populate_read);
}

bool Area::blank(Range pages) const noexcept { return replace_pages((*this)[pages], read_write); }

bool Area::forbid(Range pages) const noexcept { return replace_pages((*this)[pages], PROT_NONE); }

// It maps what lies past the end of a page of shared memory, which takes no descriptor.
bool Area::poison(Range pages) const noexcept {
  void* seed =
      mmap(nullptr, page_size, read_write, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (seed == MAP_FAILED) return false;
  munlock(seed, page_size);
  void* grown = mremap(seed, page_size, 2 * page_size, MREMAP_MAYMOVE);
  if (grown == MAP_FAILED) {
    munmap(seed, page_size);
    return false;
  }
  void* to = mremap(static_cast<std::byte*>(grown) + page_size, 0, pages.size(),
                    MREMAP_MAYMOVE | MREMAP_FIXED, data() + pages.begin);
  munmap(grown, 2 * page_size);
  return to != MAP_FAILED;
}

bool Area::allow(Range pages, int protection) const noexcept {
  return mprotect(data() + pages.begin, pages.size(), protection) == 0;
}

// An old size of 0 asks for a second mapping of the same pages, so no descriptor has to be kept.
void Area::alias(Range pages, std::byte* source, bool writable) const {
  void* to = mremap(source, 0, pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED, data() + pages.begin);
  checked(to == MAP_FAILED ? -1 : 0, "mapping a window");
  madvise(to, pages.size(), MADV_DONTFORK);
  if (!writable) checked(mprotect(to, pages.size(), PROT_READ), "mapping a window");
}

void Area::adopt(std::uint64_t at, Area& source) const {
  const std::size_t size = source.bytes_.size();
  void* to = mremap(source.data(), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, data() + at);
  checked(to == MAP_FAILED ? -1 : 0, "mapping a window");
  source.bytes_ = {};
}

Userfault::Userfault(ByteSpan pages, Use use)
    : fd_(static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | user_mode_only))) {
  if (!fd_ && (errno == EMFILE || errno == ENFILE || errno == ENOMEM)) {
    checked(-1, "creating a userfaultfd");
  }
  if (!fd_) {
    throw NoUserfaultfd(errno == EINVAL ? "userfaultfd needs Linux 5.11 or later"
                                        : "userfaultfd is forbidden to this process, as it "
                                          "is in most containers, or is not in the kernel");
  }
  const bool caches = use == Use::cache;
  uffdio_api api{.api = UFFD_API, .features = caches ? 0 : feature_protect_shared};
  uffdio_register wanted{
      .range = range_of(pages),
      .mode = UFFDIO_REGISTER_MODE_WP | (caches ? UFFDIO_REGISTER_MODE_MISSING : 0)};
  if (ioctl(fd(), UFFDIO_API, &api) < 0 || ioctl(fd(), UFFDIO_REGISTER, &wanted) < 0) {
    throw NoUserfaultfd("this kernel's userfaultfd cannot protect pages from stores");
  }
}

std::optional<Userfault::Fault> Userfault::next() const {
  uffd_msg message{};
  if (read(fd(), &message, sizeof message) != sizeof message) return {};
  return Fault{reinterpret_cast<std::byte*>(page_floor(message.arg.pagefault.address)),
               (message.arg.pagefault.flags & UFFD_PAGEFAULT_FLAG_WRITE) != 0};
}

void Userfault::fill(ByteSpan pages, const std::byte* from, bool writable) const {
  for (std::uint64_t done = 0; done < pages.size();) {
    uffdio_copy copy{.dst = range_of(pages).start + done,
                     .src = reinterpret_cast<std::uintptr_t>(from + done),
                     .len = pages.size() - done,
                     .mode = UFFDIO_COPY_MODE_DONTWAKE | (writable ? 0 : UFFDIO_COPY_MODE_WP)};
    const int result = ioctl(fd(), UFFDIO_COPY, &copy);
    if (result < 0 && errno != EAGAIN) checked(result, "filling a window's pages");
    done += std::max<std::int64_t>(copy.copy, 0);
  }
}

void Userfault::protect(ByteSpan pages, bool on) const {
  uffdio_writeprotect change{range_of(pages), on ? UFFDIO_WRITEPROTECT_MODE_WP : 0};
  checked(ioctl(fd(), UFFDIO_WRITEPROTECT, &change), "protecting a window's pages");
}

void Userfault::wake(ByteSpan pages) const {
  uffdio_range range = range_of(pages);
  ioctl(fd(), UFFDIO_WAKE, &range);
}

void Userfault::forget(ByteSpan pages) const {
  uffdio_range range = range_of(pages);
  ioctl(fd(), UFFDIO_UNREGISTER, &range);
  // The kernel wakes before it has unregistered, which misses a thread that faults in between.
  wake(pages);
}

}  // namespace softub
