// Device memory, on which any access by the CPU faults: plain, virtual, and of other processes.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "memory.hpp"

namespace {

constexpr std::size_t kGranularity = 2 << 20;

struct Location {
  int type, id;
};
struct AllocationProperties {
  int type, handle_types;
  Location location;
};
struct AccessDescription {
  Location location;
  int flags;
};
struct IpcHandle {
  BlockName name;
  char unused[64 - sizeof(BlockName)];
};

auto& created_blocks = *new std::map<std::uint64_t, std::shared_ptr<Block>>;

std::size_t free_bytes(const Gpu& gpu) {
  const std::size_t total = driver.settings["device_bytes"];
  return total - std::min(total, gpu.used);
}

std::size_t extent_of(std::size_t size) { return kPage + (size + kPage - 1) / kPage * kPage; }

void* map_nothing(std::size_t size) {
  return mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

Address reserve_addresses(std::size_t size, std::size_t alignment = kPage) {
  const std::size_t slack = alignment - kPage;
  void* pages = map_nothing(size + slack);
  require(pages != MAP_FAILED, OUT_OF_MEMORY);
  const auto start = reinterpret_cast<Address>(pages);
  const Address base = (start + slack) / alignment * alignment;
  munmap(pages, base - start);
  munmap(reinterpret_cast<void*>(base + size), start + slack - base);
  return base;
}

void free_addresses(const Range& range) { munmap(reinterpret_cast<void*>(range.base), range.size); }

void* map_block(const BlockName& name, int fd, void* at = nullptr) {
  return mmap(at, name.size, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0), fd,
              name.offset + kPage);
}

// Fails once the exporter has freed the block, or has exited.
std::shared_ptr<std::byte> open_block(const BlockName& name) {
  const auto path = "/proc/" + std::to_string(name.pid) + "/fd/" + std::to_string(name.fd);
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(fd >= 0, INVALID_HANDLE);
  BlockName found{};
  const bool live = pread(fd, &found, sizeof found, name.offset) > 0 && found.nonce == name.nonce;
  void* pages = live ? map_block(name, fd) : nullptr;
  close(fd);
  require(live, INVALID_HANDLE);
  return own_pages(pages, name.size);
}

Range& reservation_of(Address address, std::size_t size) {
  Range* range = overlapping(ranges, address);
  require(range && range->kind == Range::reserved && address + size <= range->base + range->size);
  return *range;
}

// Visits the mappings that make up exactly these bytes.
void for_mappings(Address address, std::size_t size, const std::function<void(Mapping&)>& visit) {
  Range& range = reservation_of(address, size);
  for (Address at = address; at != address + size;) {
    require(range.mappings.contains(at) && at + range.mappings[at].size <= address + size);
    Mapping& mapping = range.mappings[at];
    at += mapping.size;
    visit(mapping);
  }
}

}  // namespace

Block::Block(Gpu& gpu, std::size_t size) : gpu(gpu) {
  static const int fd = memfd_create("stand-in device memory", MFD_CLOEXEC);
  static off_t end = 0;
  require(size != 0);
  require(size <= free_bytes(gpu), OUT_OF_MEMORY);
  name = {getpid(), fd, gpu.physical, end, size, 0};
  end += extent_of(size);
  require(getrandom(&name.nonce, sizeof name.nonce, 0) > 0 && ftruncate(fd, end) == 0 &&
              pwrite(fd, &name, sizeof name, name.offset) > 0,
          OUT_OF_MEMORY);
  gpu.used += size;
  count("allocations");
  count("device_bytes", size);
}

// A process that still has it open loses the bytes: NVIDIA leaves that case undefined.
Block::~Block() {
  fallocate(name.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, name.offset, extent_of(name.size));
  gpu.used -= name.size;
  count("allocations", -1);
  count("device_bytes", -name.size);
}

EXPORT Result cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  return call(Needs::context, [&] {
    *free = free_bytes(current_gpu());
    *total = driver.settings["device_bytes"];
  });
}

EXPORT Result cuMemAlloc_v2(Address* address, std::size_t size) {
  return call(Needs::safe, [&] {
    const auto block = std::make_shared<Block>(current_gpu(), size);
    const auto bytes = own_pages(map_block(block->name, block->name.fd), size);
    std::memset(bytes.get(), kGarbage, size);
    *address = reserve_addresses(size);
    add_range(Range::allocated, {*address, size, block->gpu.ordinal, block}, bytes);
  });
}

EXPORT Result cuMemFree_v2(Address address) {
  return call(Needs::safe, [&] { free_addresses(remove_range(Range::allocated, address)); });
}

EXPORT Result cuIpcGetMemHandle(IpcHandle* handle, Address address) {
  return call(Needs::context, [&] {
    Range* range = overlapping(ranges, address);
    require(range && range->kind == Range::allocated);
    *handle = {range->mappings[range->base].block->name, {}};
  });
}

EXPORT Result cuIpcOpenMemHandle_v2(Address* address, IpcHandle handle, unsigned flags) {
  return call(Needs::safe, [&] {
    const BlockName& name = handle.name;
    require(flags == 1);  // CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    require(name.pid != getpid(), INVALID_CONTEXT);
    const auto gpu = std::ranges::find(driver.gpus, name.physical_gpu,
                                       [](const auto& entry) { return entry.second.physical; });
    require(gpu != driver.gpus.end(), INVALID_DEVICE);
    const auto bytes = open_block(name);
    const auto known =
        std::ranges::find(ranges, name.nonce, [](const auto& entry) { return entry.second.nonce; });
    Range& range = known != ranges.end()
                       ? known->second
                       : add_range(Range::imported,
                                   {reserve_addresses(name.size), name.size, gpu->first}, bytes);
    range.nonce = name.nonce;
    if (range.opened++ == 0) count("ipc_mappings");
    *address = range.base;
  });
}

EXPORT Result cuIpcCloseMemHandle(Address address) {
  return call(Needs::safe, [&] {
    require(ranges.contains(address) && ranges[address].opened > 0);
    if (--ranges[address].opened > 0) return;
    // Another thread may open the handle again while this one waits.
    ranges[address].nonce = 0;
    free_addresses(remove_range(Range::imported, address));
    count("ipc_mappings", -1);
  });
}

EXPORT Result cuMemCreate(std::uint64_t* handle, std::size_t size,
                          const AllocationProperties* properties, std::uint64_t flags) {
  return call(Needs::health, [&] {
    require(size % kGranularity == 0 && flags == 0);
    require(properties->type == 1 && properties->location.type == 1);  // pinned, on a device
    const auto block = std::make_shared<Block>(gpu_at(properties->location.id), size);
    *handle = block->name.nonce;
    created_blocks[*handle] = block;
  });
}

EXPORT Result cuMemRelease(std::uint64_t handle) {
  return call(Needs::health, [&] { require(created_blocks.erase(handle)); });
}

EXPORT Result cuMemAddressReserve(Address* address, std::size_t size, std::size_t alignment,
                                  Address /*hint*/, std::uint64_t flags) {
  return call(Needs::health, [&] {
    require(size != 0 && size % kPage == 0 && flags == 0);
    *address = reserve_addresses(size, std::max(alignment, kGranularity));
    ranges[*address] = {Range::reserved, *address, size, own_pages(map_nothing(size), size)};
  });
}

EXPORT Result cuMemAddressFree(Address address, std::size_t size) {
  return call(Needs::health, [&] {
    const Range& range = reservation_of(address, size);
    require(range.size == size && range.mappings.empty());
    free_addresses(range);
    ranges.erase(address);
  });
}

EXPORT Result cuMemMap(Address address, std::size_t size, std::size_t offset, std::uint64_t handle,
                       std::uint64_t flags) {
  return call(Needs::health, [&] {
    Range& range = reservation_of(address, size);
    require(address % kGranularity == 0 && offset == 0 && flags == 0);
    require(created_blocks.contains(handle) && !overlapping(range.mappings, address, size));
    const auto block = created_blocks[handle];
    require(size == block->name.size);
    std::byte* bytes = range.bytes.get() + (address - range.base);
    require(map_block(block->name, block->name.fd, bytes) != MAP_FAILED, OUT_OF_MEMORY);
    std::memset(bytes, kGarbage, size);
    range.mappings[address] = {address, size, block->gpu.ordinal, block, false, false};
  });
}

EXPORT Result cuMemSetAccess(Address address, std::size_t size, const AccessDescription* access,
                             std::size_t count) {
  return call(Needs::health, [&] {
    require(count == 1);
    for_mappings(address, size, [&](Mapping& mapping) {
      mapping.readable = access->flags & 1;
      mapping.writable = access->flags & 2;
    });
  });
}

// Like the real call, it does not wait for work that uses the memory.
EXPORT Result cuMemUnmap(Address address, std::size_t size) {
  return call(Needs::health, [&] {
    auto& mappings = reservation_of(address, size).mappings;
    for_mappings(address, size, [&](Mapping& mapping) { mappings.erase(Address{mapping.base}); });
  });
}
