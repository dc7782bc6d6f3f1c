#include "device/window/pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

namespace softub {
namespace {

// Older headers lack these.
constexpr int populate_read = 22;
constexpr int populate_write = 23;

constexpr int read_write = PROT_READ | PROT_WRITE;

// The kernel's units of work, such as page tables, then start where the window's do.
constexpr std::uint64_t alignment = 2 << 20;

// Zeros if `file` is negative.
void* map_pages(void* at, std::size_t size, int protection, int file = -1) {
  const int kind = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
  void* data = mmap(at, size, protection, kind | (at != nullptr ? MAP_FIXED : 0), file, 0);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, size, MADV_DONTFORK);
  // A huge page would make 511 others present that nobody asked for.
  madvise(data, size, MADV_NOHUGEPAGE);
  return data;
}

// After mlockall(MCL_FUTURE), a new mapping has all its pages at once. One that grows from an
// unlocked page has none.
void* map_unlocked(void* at, std::size_t size, int protection, int file = -1) {
  void* seed = map_pages(nullptr, page_size, protection, file);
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
  return map_unlocked(pages.data(), pages.size(), protection) != nullptr ||
         map_pages(pages.data(), pages.size(), protection) != nullptr;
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
  auto* data = static_cast<std::byte*>(map_unlocked(nullptr, size + alignment, read_write));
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

void Area::reserve_again() const noexcept { map_pages(data(), bytes_.size(), PROT_NONE); }

void Area::map(const Fd& file, int protection) const {
  void* to = map_unlocked(data(), bytes_.size(), protection, file.get());
  checked(to != nullptr ? 0 : -1, "mapping a window's memory");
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

}  // namespace softub
