// AVX2 with FMA and F16C.
#include <immintrin.h>

namespace vitops {
constexpr int kLanes = 8;
constexpr int kTileVectors = 3;                // 12 sums, 3 operands and a broadcast fill the 16 registers
constexpr bool kBuildsVnni = VITOPS_AVX_VNNI;  // setup.py asks the assembler
}  // namespace vitops

#include "vector.h"

namespace vitops {
namespace {

VITOPS_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
VITOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
VITOPS_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
VITOPS_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
VITOPS_INLINE Vec times_power_of_two(Vec x, Power power) { return x * power.as_factor(); }

VITOPS_INLINE __m128i load_halves(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
VITOPS_INLINE void store_halves(void* to, __m128i x) { _mm_storeu_si128(static_cast<__m128i*>(to), x); }

VITOPS_INLINE Vec load(const BFloat16* from) { return (Vec)((Bits)_mm256_cvtepu16_epi32(load_halves(from)) << 16); }
VITOPS_INLINE Vec load(const Float16* from) { return _mm256_cvtph_ps(load_halves(from)); }
VITOPS_INLINE void store(Float16* to, Vec x) { store_halves(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
VITOPS_INLINE void store(BFloat16* to, Vec x) {
  const __m256i bits = (__m256i)bfloat16_bits(x);
  store_halves(to, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
}
VITOPS_INLINE void store_low_bytes(uint8_t* to, Bits x) {
  const __m256i fours = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  const __m128i eight = _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), eight);
}

// As assembly, because a compiler that is allowed AVX-VNNI may use it anywhere.
VITOPS_INLINE Bits dot_bytes(Bits a, Bits b, Bits sum) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
VITOPS_INLINE Bits dot_shorts(Shorts a, Shorts b) { return (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
VITOPS_INLINE Bits dot_bytes_by_pairs(Bits a, Bits b) {
  return dot_shorts((Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b), Shorts{} + 1);
}
VITOPS_INLINE Shorts load_signed_bytes(const uint8_t* from) { return (Shorts)_mm256_cvtepi8_epi16(load_halves(from)); }
VITOPS_INLINE uint32_t sign_bits(Ints x) { return _mm256_movemask_ps((Vec)x); }

}  // namespace
}  // namespace vitops

#include "table.h"

const vitops::Kernels vitops::kAvx2Kernels[] = {kernels_for<float>(), kernels_for<BFloat16>(), kernels_for<Float16>()};
