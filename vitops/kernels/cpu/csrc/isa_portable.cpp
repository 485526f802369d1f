// 128-bit vectors on any processor: NEON on Arm, SSE2 on x86.
#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace vitops {
constexpr int kLanes = 4;
constexpr bool kBuildsVnni = false;
#ifdef __aarch64__
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;  // with no fused multiply-add, products need registers too
#endif
}  // namespace vitops

#include "vector.h"

namespace vitops {
namespace {

#ifdef __aarch64__
VITOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
VITOPS_INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
VITOPS_INLINE Vec min(Vec a, Vec b) { return vminq_f32(a, b); }
#else
VITOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
VITOPS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
VITOPS_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

VITOPS_INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
VITOPS_INLINE Vec times_power_of_two(Vec x, Power power) { return x * power.as_factor(); }

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

VITOPS_INLINE Bits load_halves(const void* from) {
  Halves halves;
  memcpy(&halves, from, sizeof halves);
  return __builtin_convertvector(halves, Bits);
}

VITOPS_INLINE void store_halves(void* to, Bits bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  memcpy(to, &halves, sizeof halves);
}

VITOPS_INLINE Vec load(const BFloat16* from) { return (Vec)(load_halves(from) << 16); }
VITOPS_INLINE void store(BFloat16* to, Vec x) { store_halves(to, bfloat16_bits(x)); }

VITOPS_INLINE void store_low_bytes(uint8_t* to, Bits x) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = x[lane];
}

// float32 has 13 more fraction bits than float16, and an exponent bias larger by 112. Subnormal float16 are steps
// of 2^-24, as are the float32 just above 1/2, so adding or subtracting 1/2 converts them.
constexpr uint32_t kRebias = 112 << 23, kOneHalfBits = 0x3f000000;

VITOPS_INLINE Vec load(const Float16* from) {
  const Bits bits = load_halves(from), magnitude = bits & 0x7fff;
  Bits wide = (magnitude << 13) + kRebias;
  wide = (Ints)magnitude >= 0x7c00 ? wide + kRebias : wide;
  wide = (Ints)magnitude < 0x400 ? (Bits)((Vec)(magnitude | kOneHalfBits) - 0.5f) : wide;
  return (Vec)(wide | (bits & 0x8000) << 16);
}

VITOPS_INLINE void store(Float16* to, Vec x) {
  const Bits magnitude = (Bits)x & 0x7fffffff;
  Bits narrow = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  narrow = (Vec)magnitude < 0x1p-14f ? (Bits)((Vec)magnitude + 0.5f) - kOneHalfBits : narrow;
  narrow = (Vec)magnitude >= 0x1p16f ? Bits{} + 0x7c00 : narrow;
  narrow = x == x ? narrow : Bits{} + 0x7e00;
  store_halves(to, narrow | ((Bits)x >> 16 & 0x8000));
}

}  // namespace
}  // namespace vitops

#include "table.h"

const vitops::Kernels vitops::kPortableKernels[] = {kernels_for<float>(), kernels_for<BFloat16>(),
                                                    kernels_for<Float16>()};
