// The exponential, the hyperbolic tangent and the logarithm.
#pragma once

#include "vector.h"

namespace vitops {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr double kLog2E = 1.4426950408889634;

VITOPS_INLINE Vec size_of(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// How exactly a dtype's results are worked out.
//
// kTerms is a minimax fit of (2^x - 1) / x on [-1/2, 1/2], highest power first. A sum's error grows with the run of
// terms added one after another. In float32 that is the largest error, so longer sums are cut into runs.
struct HalfPrecision {
  static constexpr bool kIsSingle = false;
  static constexpr float kTerms[] = {0.00958287343f, 0.055906482f, 0.240240991f, 0.693124175f};  // to 2.9e-6, for lse
  static constexpr int64_t kShortRun = 1 << 30, kMediumRun = kShortRun, kLongRun = kShortRun;
};
struct SinglePrecision {
  static constexpr bool kIsSingle = true;
  static constexpr float kTerms[] = {0.000153533751f, 0.00133988785f, 0.00961843692f,
                                     0.0555033237f,   0.240226477f,   0.693147182f};  // to 1.6e-8
  static constexpr int64_t kShortRun = 20, kMediumRun = 48, kLongRun = 96;
};

// In float32, sums over tokens are set aside after each stretch of this many. One chain of additions over a very long
// segment would lose more than PyTorch's does.
constexpr int64_t kStretch = 1024;

// The run in which a score's `words` are summed. Both passes use it: a large score must cancel against its own lse.
template <class Precision>
int64_t score_run(const Segment& segment, int64_t words) {
  // PyTorch sums a small product in many runs at once, and the contract holds us to its error.
  constexpr int64_t kSmallSide = 48;
  const bool is_small = least(segment.queries, segment.keys) < kSmallSide;
  const int64_t runs = is_small ? divide_up(words, Precision::kShortRun) : divide_up(words, Precision::kLongRun);
  return runs == 1 ? words : divide_up(words, runs);
}

// e^(rate * x), for x <= 0 or NaN. It is zero from about e^-88 down, given that subnormal numbers are flushed.
class Exponential {
 public:
  explicit Exponential(double rate) : factor_(rate * kLog2E), lowest_(Power::kLowest / factor_) {}

  // In place. One exponential is a long chain of dependent steps, so several go in step.
  template <class Precision, int kCount>
  VITOPS_INLINE void apply(Vec (&x)[kCount]) const {
    Power power[kCount];
    Vec sum[kCount];
    split<Precision>(x, power, sum);
    VITOPS_UNROLL for (int i = 0; i < kCount; ++i) x[i] = times_power_of_two(fma(sum[i], x[i], splat(1)), power[i]);
  }

  // tanh(rate * x / 2) in place, for any x. It comes from e^-|y| - 1, which loses nothing to cancellation near 0.
  // Unless it is null, `derivatives` gets each 1 - tanh^2, `stride` words apart.
  template <int kCount>
  VITOPS_INLINE void tanh_of_half(Vec (&x)[kCount], float* derivatives = nullptr, int64_t stride = 0) const {
    constexpr uint32_t kSign = 0x80000000;
    Power power[kCount];
    Vec part[kCount], sum[kCount];
    VITOPS_UNROLL for (int i = 0; i < kCount; ++i) part[i] = (Vec)((Bits)x[i] | kSign);
    split<SinglePrecision>(part, power, sum);
    VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
      const Vec whole = power[i].as_factor(), less_one = fma(sum[i] * part[i], whole, whole - 1);
      const Vec size = (Vec)((Bits)(less_one / (less_one + 2)) & ~kSign);
      x[i] = (Vec)((Bits)size | ((Bits)x[i] & kSign));
      if (!derivatives) continue;
      // Near 1 the difference cancels. It equals e^-|y| * (1 + |tanh|)^2, which does not.
      const Vec near_one = fma(sum[i] * part[i], whole, whole) * (size + 1) * (size + 1);
      store(derivatives + i * stride, size < 0.5f ? fma(-size, size, splat(1)) : near_one);
    }
  }

 private:
  // Afterwards the exponential is (1 + sum * x) * 2^power.
  template <class Precision, int kCount>
  VITOPS_INLINE void split(Vec (&x)[kCount], Power (&power)[kCount], Vec (&sum)[kCount]) const {
    constexpr int kTermCount = sizeof Precision::kTerms / sizeof(float);
    VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
      x[i] = max(splat(lowest_), x[i]);
      power[i] = {fma(x[i], splat(factor_), splat(Power::kShift))};
      x[i] = fma(x[i], splat(factor_), -power[i].whole());
      sum[i] = splat(Precision::kTerms[0]);
    }
    VITOPS_UNROLL for (int term = 1; term < kTermCount; ++term) {
      VITOPS_UNROLL for (int i = 0; i < kCount; ++i) sum[i] = fma(sum[i], x[i], splat(Precision::kTerms[term]));
    }
  }

  float factor_, lowest_;
};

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
