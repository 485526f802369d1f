// What a call does to its scores between the product and the softmax: a soft cap, and then ALiBi or a grid's bias.
//
// Both passes go through `ScoreChange::apply`, so they get the same bits and a large score cancels against its lse.
#pragma once

#include "elementary.h"
#include "product.h"

namespace vitops {
namespace {

// A bias gives one vector of lanes for each row of one register tile after another.
struct NoBias {
  VITOPS_INLINE void next(Vec (&bias)[kTileRows]) const {
    VITOPS_UNROLL for (Vec& each : bias) each = Vec{};
  }
};

// Lanes are tokens of either side, and rows are those of the other.
class Alibi {
 public:
  // `distance` is that of the first lane from the first row.
  Alibi(float slope, int64_t distance)
      : distance_(__builtin_convertvector(lane_numbers(), Vec) + float(distance)), factor_(splat(-slope)) {}

  VITOPS_INLINE void next(Vec (&bias)[kTileRows]) {
    VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) bias[i] = size_of(distance_ - float(i)) * factor_;
    distance_ -= float(kTileRows);
  }

 private:
  Vec distance_, factor_;
};

// A bias that lies ready, [row][kTile].
struct StoredBias {
  const float* rows;

  VITOPS_INLINE void next(Vec (&bias)[kTileRows]) {
    VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) bias[i] = load(rows + i * kTile);
    rows += kTileRows * kTile;
  }
};

class ScoreChange {
 public:
  // `scale` is that of the products which `apply` is given.
  ScoreChange(const Changes& changes, double scale) : changes_(changes), scale_(scale) {
    if (!is_capped()) return;
    // The rate must fit in float32. Only products past 1e26, or under 1e-35, could tell these bounds.
    const double size = scale < 0 ? -scale : scale, cap = changes.softcap < size * 1e30 ? changes.softcap : size * 1e30;
    const double rate = size == 0 ? 1 : 2 * size / cap;
    exponential_ = Exponential(rate < 1e36 ? rate : 1e36);
    signed_cap_ = scale < 0 ? -cap : cap;
  }

  bool is_capped() const { return changes_.softcap > 0; }
  bool has_grid() const { return changes_.rows > 0; }
  bool is_any() const { return is_capped() || has_grid() || changes_.slopes; }

  // Calls `body` with ALiBi's bias, or with none.
  template <class Body>
  VITOPS_INLINE Vec with_alibi(const Segment& segment, int64_t head, int64_t distance, Body body) const {
    if (!changes_.slopes) return body(NoBias{});
    const float slope = changes_.slopes[segment.index * changes_.segment_stride + head * changes_.head_stride];
    return body(Alibi(slope, distance));
  }

  // Turns one vector of lanes from products into scores, in whole register tiles of `rows`. Returns the highest of
  // them and `high`. Under a cap, `derivatives` gets that of each score by its scaled product, unless it is null.
  template <class Bias>
  Vec apply(float* scores, float* derivatives, int64_t rows, Bias bias, Vec high) const {
    return is_capped() ? apply<true>(scores, derivatives, rows, bias, high)
                       : apply<false>(scores, derivatives, rows, bias, high);
  }

 private:
  template <bool kIsCapped, class Bias>
  __attribute__((noinline)) Vec apply(float* scores, float* derivatives, int64_t rows, Bias given, Vec high) const {
    Bias bias = given;  // An argument stays in memory, where any store might change it.
    const Vec factor = splat(kIsCapped ? signed_cap_ : scale_);
    const Exponential exponential = exponential_;
    for (int64_t at = 0; at < rows * kTile; at += kTileRows * kTile) {
      Vec x[kTileRows], added[kTileRows];
      VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) x[i] = load(scores + at + i * kTile);
      if (kIsCapped && derivatives) exponential.tanh_of_half(x, derivatives + at, kTile);
      if (kIsCapped && !derivatives) exponential.tanh_of_half(x);
      bias.next(added);
      VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) {
        x[i] = fma(x[i], factor, added[i]);
        store(scores + at + i * kTile, x[i]);
      }
      high = max(high, max(max(x[0], x[1]), max(x[2], x[3])));
    }
    return high;
  }

  const Changes& changes_;
  float scale_, signed_cap_ = 0;
  Exponential exponential_{1};
};

}  // namespace
}  // namespace vitops
