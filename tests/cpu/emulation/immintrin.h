// Stands in for the compiler's header, so that the AVX-512 builds run on a processor with AVX2.
//
// SIMDe defines the arithmetic and the permutes. It lacks the conversions and the masked load, which are written
// below from Intel's descriptions, as two AVX2 halves where there is one.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#if defined(__AVX2__) && !defined(VITOPS_INSIDE_SIMDE)
#define VITOPS_INSIDE_SIMDE
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/loadu.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/scalef.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/storeu.h>

namespace {

template <class To, class From>
To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, int kCount>
struct Parts {
  T at[kCount];
};

inline __m512 emulated_cvtph_ps(__m256i x) {
  const auto halves = bits_as<Parts<__m128i, 2>>(x);
  return bits_as<__m512>(Parts<__m256, 2>{{_mm256_cvtph_ps(halves.at[0]), _mm256_cvtph_ps(halves.at[1])}});
}

template <int kRounding>
__m256i emulated_cvtps_ph(__m512 x) {
  const auto halves = bits_as<Parts<__m256, 2>>(x);
  return _mm256_setr_m128i(_mm256_cvtps_ph(halves.at[0], kRounding), _mm256_cvtps_ph(halves.at[1], kRounding));
}

inline __m512i emulated_cvtepu16_epi32(__m256i x) {
  const auto halves = bits_as<Parts<__m128i, 2>>(x);
  return bits_as<__m512i>(
      Parts<__m256i, 2>{{_mm256_cvtepu16_epi32(halves.at[0]), _mm256_cvtepu16_epi32(halves.at[1])}});
}

inline __m512i emulated_cvtepi8_epi16(__m256i x) {
  const auto halves = bits_as<Parts<__m128i, 2>>(x);
  return bits_as<__m512i>(Parts<__m256i, 2>{{_mm256_cvtepi8_epi16(halves.at[0]), _mm256_cvtepi8_epi16(halves.at[1])}});
}

inline __m256i emulated_cvtepi32_epi16(__m512i x) {
  Parts<uint16_t, 16> narrow;
  for (int i = 0; i < 16; ++i) narrow.at[i] = bits_as<Parts<uint32_t, 16>>(x).at[i];
  return bits_as<__m256i>(narrow);
}

inline __m128i emulated_cvtepi32_epi8(__m512i x) {
  Parts<uint8_t, 16> narrow;
  for (int i = 0; i < 16; ++i) narrow.at[i] = bits_as<Parts<uint32_t, 16>>(x).at[i];
  return bits_as<__m128i>(narrow);
}

inline uint32_t emulated_movepi32_mask(__m512i x) {
  const auto halves = bits_as<Parts<__m256, 2>>(x);
  return _mm256_movemask_ps(halves.at[0]) | _mm256_movemask_ps(halves.at[1]) << 8;
}

template <class Words>
Words emulated_dpbusd(Words sum, Words a, Words b) {
  for (int i = 0; i < int(sizeof sum); ++i) sum[i / 4] += uint8_t(a[i / 4] >> i % 4 * 8) * int8_t(b[i / 4] >> i % 4 * 8);
  return sum;
}

// Ties to even. A subnormal input gives zero, and a NaN is made quiet.
inline __m256i emulated_cvtneps_pbh(__m512 x) {
  Parts<uint16_t, 16> narrow;
  for (int i = 0; i < 16; ++i) {
    const uint32_t bits = bits_as<Parts<uint32_t, 16>>(x).at[i], magnitude = bits & 0x7fffffff;
    const uint32_t high = bits >> 16, low = bits & 0xffff;
    const bool rounds_up = low > 0x8000 || (low == 0x8000 && high % 2);
    narrow.at[i] = magnitude < 0x800000 ? high & 0x8000 : magnitude > 0x7f800000 ? high | 0x40 : high + rounds_up;
  }
  return bits_as<__m256i>(narrow);
}

// The second argument fills the low half.
inline __m512i emulated_cvtne2ps_pbh(__m512 high, __m512 low) {
  return bits_as<__m512i>(Parts<__m256i, 2>{{emulated_cvtneps_pbh(low), emulated_cvtneps_pbh(high)}});
}

inline __m512i emulated_maskz_loadu_epi16(uint32_t mask, const void* from) {
  Parts<uint16_t, 32> loaded;
  for (int i = 0; i < 32; ++i) loaded.at[i] = mask >> i & 1 ? static_cast<const uint16_t*>(from)[i] : 0;
  return bits_as<__m512i>(loaded);
}

template <class Pairs>
__m512 emulated_dpbf16_ps(__m512 sum, Pairs a, Pairs b) {
  return simde_mm512_dpbf16_ps(sum, bits_as<simde__m512bh>(a), bits_as<simde__m512bh>(b));
}

}  // namespace

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) emulated_cvtps_ph<rounding>(x)
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtepi8_epi16 emulated_cvtepi8_epi16
#define _mm512_cvtepi32_epi16 emulated_cvtepi32_epi16
#define _mm512_cvtepi32_epi8 emulated_cvtepi32_epi8
#define _mm512_movepi32_mask emulated_movepi32_mask
// The only assembly that follows this header is that of `dot_bytes`.
#define asm(...) sum = emulated_dpbusd(sum, a, b)
#define _mm512_cvtneps_pbh emulated_cvtneps_pbh
#define _mm512_cvtne2ps_pbh emulated_cvtne2ps_pbh
#define _mm512_maskz_loadu_epi16 emulated_maskz_loadu_epi16
#define _mm512_dpbf16_ps emulated_dpbf16_ps
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_loadu_si512 simde_mm512_loadu_si512
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_min_ps simde_mm512_min_ps
#define _mm512_permutexvar_epi16 simde_mm512_permutexvar_epi16
#define _mm512_scalef_ps simde_mm512_scalef_ps
#define _mm512_set1_ps simde_mm512_set1_ps
#define _mm512_storeu_si512 simde_mm512_storeu_si512
#endif
