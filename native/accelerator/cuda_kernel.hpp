// A kernel that makes many small copies at once. The driver's own calls take 1 µs of the CPU for
// each, or 5 µs within a GPU. The driver compiles this text for whichever GPU it has.
#pragma once

#include <array>
#include <cstdint>

namespace softub::cuda {

// Its one parameter, which may have 4 KiB.
struct CopyList {
  static constexpr std::size_t capacity = 200;

  std::array<std::uint64_t, capacity> to;
  std::array<std::uint64_t, capacity> from;
  std::array<std::uint32_t, capacity> sizes;
};
static_assert(sizeof(CopyList) == 4000);

inline constexpr const char* copy_kernel_name = "softub_copy";

// Copy x is shared by the threads of the blocks (x, 0), (x, 1) and so on. They take turns at its
// 16-byte words if both its ends are aligned, and then at the bytes that are left.
inline constexpr const char* copy_kernel_ptx = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .entry softub_copy(.param .align 8 .b8 list[4000]) {
  .reg .pred %done, %aligned;
  .reg .b32 %copy, %block, %blocks, %width, %thread, %threads, %a, %b, %c, %d;
  .reg .b64 %list, %entry, %to, %from, %size, %body, %at, %step, %address;

  mov.u32 %copy, %ctaid.x;
  mov.u64 %list, list;
  mad.wide.u32 %entry, %copy, 8, %list;
  ld.param.u64 %to, [%entry];
  ld.param.u64 %from, [%entry + 1600];
  mad.wide.u32 %entry, %copy, 4, %list;
  ld.param.u32 %a, [%entry + 3200];
  cvt.u64.u32 %size, %a;

  mov.u32 %block, %ctaid.y;
  mov.u32 %blocks, %nctaid.y;
  mov.u32 %width, %ntid.x;
  mov.u32 %thread, %tid.x;
  mad.lo.u32 %thread, %block, %width, %thread;
  mul.lo.u32 %threads, %blocks, %width;

  or.b64 %address, %to, %from;
  and.b64 %address, %address, 15;
  setp.eq.u64 %aligned, %address, 0;
  and.b64 %body, %size, -16;
  selp.b64 %body, %body, 0, %aligned;

  mul.wide.u32 %at, %thread, 16;
  mul.wide.u32 %step, %threads, 16;
next_word:
  setp.ge.u64 %done, %at, %body;
  @%done bra bytes;
  add.u64 %address, %from, %at;
  ld.global.v4.u32 {%a, %b, %c, %d}, [%address];
  add.u64 %address, %to, %at;
  st.global.v4.u32 [%address], {%a, %b, %c, %d};
  add.u64 %at, %at, %step;
  bra next_word;

bytes:
  mad.wide.u32 %at, %thread, 1, %body;
  cvt.u64.u32 %step, %threads;
next_byte:
  setp.ge.u64 %done, %at, %size;
  @%done ret;
  add.u64 %address, %from, %at;
  ld.global.u8 %a, [%address];
  add.u64 %address, %to, %at;
  st.global.u8 [%address], %a;
  add.u64 %at, %at, %step;
  bra next_byte;
}
)";

}  // namespace softub::cuda
