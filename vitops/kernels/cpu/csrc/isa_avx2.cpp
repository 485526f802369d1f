// AVX2 with FMA and F16C.
#include <immintrin.h>

namespace vitops {
constexpr int kLanes = 8;
constexpr int kTileVectors = 3;  // 12 sums, 3 operands and a broadcast fill the 16 registers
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

}  // namespace
}  // namespace vitops

#include "table.h"

const vitops::Kernels vitops::kAvx2Kernels[] = {kernels_for<float>(), kernels_for<BFloat16>(), kernels_for<Float16>()};
