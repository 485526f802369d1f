// The exponential and the logarithm.
#pragma once

#include "vector.h"

namespace vitops {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr double kLog2E = 1.4426950408889634;

// Minimax fits of (2^x - 1) / x on [-1/2, 1/2], highest power first. The relative error of 2^x is 2.9e-6 for
// half precision, where lse is what needs it, and 1.6e-8 for float32.
struct CoarseExp {
  static constexpr float kTerms[] = {0.00958287343f, 0.055906482f, 0.240240991f, 0.693124175f};
};
struct FineExp {
  static constexpr float kTerms[] = {0.000153533751f, 0.00133988785f, 0.00961843692f, 0.0555033237f, 0.240226477f, 0.693147182f};
};

// 2^x in place, for x <= 0 or NaN. One exponential is a long chain of dependent steps, so several go in step.
template <class Fit, int kCount>
VITOPS_INLINE void exp2(Vec (&x)[kCount]) {
  constexpr int kTermCount = sizeof Fit::kTerms / sizeof(float);
  Vec whole[kCount], sum[kCount];
  VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
    x[i] = max(splat(kZeroPower), x[i]);
    whole[i] = nearest_integer(x[i]);
    x[i] -= whole[i];
    sum[i] = splat(Fit::kTerms[0]);
  }
  VITOPS_UNROLL for (int term = 1; term < kTermCount; ++term) {
    VITOPS_UNROLL for (int i = 0; i < kCount; ++i) sum[i] = fma(sum[i], x[i], splat(Fit::kTerms[term]));
  }
  VITOPS_UNROLL for (int i = 0; i < kCount; ++i) x[i] = times_power_of_two(fma(sum[i], x[i], splat(1)), whole[i]);
}

// The natural logarithm of a normal, positive x, or NaN.
inline Vec log(Vec x) {
  constexpr uint32_t kRootHalfBits = 0x3f3504f3;
  Ints exponent = (Ints)((Bits)x - kRootHalfBits) >> 23;
  Vec mantissa = (Vec)((Bits)x - ((Bits)exponent << 23));
  // log(m) = 2 atanh(z), and |z| < 0.172.
  Vec z = (mantissa - 1) / (mantissa + 1), square = z * z;
  Vec series = splat(2.f / 9);
  VITOPS_UNROLL for (int power = 7; power > 0; power -= 2) series = fma(series, square, splat(2.f / power));
  Vec result = fma(__builtin_convertvector(exponent, Vec), splat(float(1 / kLog2E)), series * z);
  return x == x ? result : x;
}

}  // namespace
}  // namespace vitops
