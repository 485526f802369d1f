// The primitives that the two AVX-512 builds share.
#pragma once

#include <immintrin.h>

namespace vitops {
constexpr int kLanes = 16;
constexpr int kTileVectors = 4;  // 16 sums hide a latency of 6 at two instructions a cycle
constexpr bool kBuildsVnni = true;
}  // namespace vitops

#include "vector.h"

namespace vitops {
namespace {

VITOPS_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
VITOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
VITOPS_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
VITOPS_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
VITOPS_INLINE Vec times_power_of_two(Vec x, Power power) { return _mm512_scalef_ps(x, power.whole()); }

VITOPS_INLINE __m256i load_halves(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
VITOPS_INLINE void store_halves(void* to, __m256i x) { _mm256_storeu_si256(static_cast<__m256i*>(to), x); }

VITOPS_INLINE Vec load(const BFloat16* from) { return (Vec)((Bits)_mm512_cvtepu16_epi32(load_halves(from)) << 16); }
VITOPS_INLINE Vec load(const Float16* from) { return _mm512_cvtph_ps(load_halves(from)); }
VITOPS_INLINE void store(Float16* to, Vec x) { store_halves(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
VITOPS_INLINE void store_low_bytes(uint8_t* to, Bits x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8((__m512i)x));
}

// As assembly, because a compiler that is allowed VNNI may use it anywhere.
VITOPS_INLINE Bits dot_bytes(Bits a, Bits b, Bits sum) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
VITOPS_INLINE Bits dot_shorts(Shorts a, Shorts b) { return (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
VITOPS_INLINE Bits dot_bytes_by_pairs(Bits a, Bits b) {
  return dot_shorts((Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b), Shorts{} + 1);
}
VITOPS_INLINE Shorts load_signed_bytes(const uint8_t* from) { return (Shorts)_mm512_cvtepi8_epi16(load_halves(from)); }
VITOPS_INLINE uint32_t sign_bits(Ints x) { return _mm512_movepi32_mask((__m512i)x); }

}  // namespace
}  // namespace vitops
