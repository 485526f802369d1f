// AVX-512 with BF16, whose dot product does two multiply-adds in each lane. Other dtypes run the plain AVX-512 build.
#include "isa_avx512.h"

namespace vitops {
namespace {

VITOPS_INLINE void store(BFloat16* to, Vec x) { store_halves(to, (__m256i)_mm512_cvtneps_pbh(x)); }

// A word holds two bfloat16, the earlier one in its low half. Float32Words describes the members.
struct BFloat16Words {
  static constexpr int kPerWord = 2;
  static constexpr int kBlock = 96;

  static VITOPS_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }

  // Whole vectors are written, with zeros past the row.
  static VITOPS_INLINE void copy_along(float* words, const BFloat16* row, int64_t count) {
    for (; count > 2 * kLanes; count -= 2 * kLanes, row += 2 * kLanes, words += kLanes) {
      _mm512_storeu_si512(words, _mm512_loadu_si512(row));
    }
    _mm512_storeu_si512(words, _mm512_maskz_loadu_epi16(~0u >> (2 * kLanes - count), row));
  }
  static VITOPS_INLINE void store_along(float* words, Vec x) { store(reinterpret_cast<BFloat16*>(words), x); }

  static VITOPS_INLINE void copy_down(float* words, const BFloat16* row, int64_t stride, int64_t rows, int64_t count) {
    each_vector(count, [&](int64_t at, auto lanes) VITOPS_LAMBDA {
      const Vec second = rows > 1 ? load(row + stride + at, lanes) : Vec{};
      store(words + at, (Vec)((Bits)load(row + at, lanes) >> 16 | (Bits)second));
    });
  }
  static VITOPS_INLINE Vec join_down(const Vec* rows) {
    const Bits lanes = (Bits)lane_numbers();
    const Bits taking_turns = lanes | (lanes + kLanes) << 16;
    return (Vec)_mm512_permutexvar_epi16((__m512i)taking_turns, (__m512i)_mm512_cvtne2ps_pbh(rows[1], rows[0]));
  }
};

}  // namespace
}  // namespace vitops

#include "table.h"

const vitops::Kernels vitops::kAvx512Bf16Kernels = kernels_for<BFloat16, BFloat16Words>();
