// The activations that a linear layer applies to its sums while they are in the cache.
#pragma once

#include "elementary.h"

namespace vitops {
namespace {

// x * sigmoid(x * (linear + cubic * x^2)).
template <int kCount>
VITOPS_INLINE void gate(Vec (&x)[kCount], float linear, float cubic) {
  Vec small[kCount];
  VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
    const Vec size = min(splat(100), size_of(x[i]));  // the gate is open or shut by then, and infinity times 0 is NaN
    small[i] = size * fma(size * -cubic, size, splat(-linear));
  }
  Exponential(1).apply<SinglePrecision>(small);
  VITOPS_UNROLL for (int i = 0; i < kCount; ++i) x[i] *= (x[i] < 0 ? small[i] : splat(1)) / (1 + small[i]);
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
template <int kCount>
VITOPS_INLINE void gelu(Vec (&x)[kCount]) {
  constexpr float kTerms[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  constexpr double kDensityAtZero = 0.3989422804014327;
  Vec density[kCount];
  VITOPS_UNROLL for (int i = 0; i < kCount; ++i) density[i] = -x[i] * x[i];
  Exponential(0.5).apply<SinglePrecision>(density);
  VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
    const Vec t = 1 / fma(size_of(x[i]), splat(0.2316419f), splat(1));
    Vec sum = splat(kTerms[0] * kDensityAtZero);
    VITOPS_UNROLL for (int term = 1; term < 5; ++term) sum = fma(sum, t, splat(kTerms[term] * kDensityAtZero));
    const Vec tail = sum * t * density[i];
    x[i] *= x[i] < 0 ? tail : 1 - tail;
  }
}

template <int kCount>
VITOPS_INLINE void activate(Vec (&x)[kCount], int64_t activation) {
  constexpr double kTwiceRootTwoOverPi = 1.5957691216057308;
  if (activation == kGelu) gelu(x);
  if (activation == kTanhGelu) gate(x, kTwiceRootTwoOverPi, kTwiceRootTwoOverPi * 0.044715);
  if (activation == kQuickGelu || activation == kSilu) gate(x, activation == kSilu ? 1 : 1.702f, 0);
}

}  // namespace
}  // namespace vitops
