// Switches stacks in a dozen instructions. swapcontext makes a system call each time,
// which would make the emulator ten times slower.
#pragma once

#include <cstdint>

// Saves the caller in *from, and resumes the fibre that `to` was saved or made for.
extern "C" __attribute__((visibility("hidden"))) void switch_fibre(void** from,
                                                                   void* to);

#if defined(__x86_64__)

constexpr int kFrameWords = 8, kReturnWord = 6;
asm(R"(
  .pushsection .text
switch_fibre:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

#elif defined(__aarch64__)

constexpr int kFrameWords = 20, kReturnWord = 11;
asm(R"(
  .pushsection .text
  .balign 4
switch_fibre:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];   stp x21, x22, [sp, #16];  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48];  stp x27, x28, [sp, #64];  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];    stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];   ldp x21, x22, [sp, #16];  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48];  ldp x27, x28, [sp, #64];  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];    ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
  .popsection
)");

#else
#error "The emulator runs on x86-64 and 64-bit Arm."
#endif

// A fibre that starts in `entry`, which must not return. `top` is 16-byte aligned.
inline void* make_fibre(char* top, void (*entry)()) {
  auto* frame = reinterpret_cast<std::uintptr_t*>(top) - kFrameWords;
  for (int i = 0; i < kFrameWords; ++i) frame[i] = 0;
  frame[kReturnWord] = reinterpret_cast<std::uintptr_t>(entry);
  return frame;
}
