// AVX-512 F, BW, DQ and VL.
#include "isa_avx512.h"

namespace vitops {
namespace {

VITOPS_INLINE void store(BFloat16* to, Vec x) { store_halves(to, _mm512_cvtepi32_epi16((__m512i)bfloat16_bits(x))); }

}  // namespace
}  // namespace vitops

#include "table.h"

const vitops::Kernels vitops::kAvx512Kernels[] = {kernels_for<float>(), kernels_for<BFloat16>(),
                                                  kernels_for<Float16>()};
