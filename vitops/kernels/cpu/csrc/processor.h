// What this processor can run, and its floating-point mode.
#pragma once

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace vitops {
namespace {

#ifdef __x86_64__

struct CpuId {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit CpuId(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

// The builtin also checks that the operating system saves the registers.
inline Isa find_widest_isa() {
  const bool has_f16c = CpuId(1).ecx & bit_F16C;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c) return kPortable;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return kAvx2;
  }
  return __builtin_cpu_supports("avx512bf16") ? kAvx512Bf16 : kAvx512;
}

// On Intel's cores after Cooper Lake, `vdpbf16ps` does half as much in a cycle as FMA. They all have AMX, but a virtual
// machine may hide that.
inline bool has_slow_bf16_products() {
  constexpr unsigned kFamilyAndModel = 0xfff0ff0, kCooperLake = 0x50650;
  return __builtin_cpu_is("intel") && (CpuId(1).eax & kFamilyAndModel) != kCooperLake;
}

inline bool has_amx(int64_t dtype) {
  constexpr unsigned kAmxBf16 = 1 << 22, kAmxFp16 = 1 << 21;
  return dtype == kBFloat16 ? CpuId(7).edx & kAmxBf16 : dtype == kFloat16 && CpuId(7, 1).eax & kAmxFp16;
}

inline bool has_vnni(int64_t isa) {
  constexpr unsigned kAvx512Vnni = 1 << 11, kAvxVnni = 1 << 4;
  return isa >= kAvx512 ? CpuId(7).ecx & kAvx512Vnni : isa == kAvx2 && CpuId(7, 1).eax & kAvxVnni;
}

inline const Kernels& kernels_of(int64_t isa, int64_t dtype) {
  if (isa == kAvx512Bf16 && dtype == kBFloat16) return kAvx512Bf16Kernels;
  return (isa >= kAvx512 ? kAvx512Kernels : isa == kAvx2 ? kAvx2Kernels : kPortableKernels)[dtype];
}

constexpr uint64_t kFlushingMode = 0x9fc0;  // no traps, round to nearest, subnormal inputs and results are zero
inline uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }

#else

inline Isa find_widest_isa() { return kPortable; }
inline bool has_slow_bf16_products() { return false; }
inline bool has_amx(int64_t) { return false; }
inline bool has_vnni(int64_t) { return false; }
inline const Kernels& kernels_of(int64_t, int64_t dtype) { return kPortableKernels[dtype]; }

constexpr uint64_t kFlushingMode = 1 << 24;
#ifdef __aarch64__
inline uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
inline uint64_t float_mode() { return 0; }
inline void set_float_mode(uint64_t) {}
#endif

#endif

// A sharp softmax makes subnormal weights, and many processors take a hundred cycles over each. Setting the mode
// also makes it the same on every thread.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(float_mode()) { set_float_mode(kFlushingMode); }
  ~FlushSubnormals() { set_float_mode(saved_); }

 private:
  uint64_t saved_;
};

}  // namespace
}  // namespace vitops
