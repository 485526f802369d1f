// Causal and window masks over a block, whose lanes are tokens of one side and whose rows are tokens of the other.
#pragma once

#include "elementary.h"
#include "product.h"

namespace vitops {
namespace {

// `range` out to multiples of `step`, within `limits`.
constexpr Range widened(Range range, int64_t step, Range limits) {
  return overlap({round_down(range.begin, step), round_up(range.end, step)}, limits);
}

// The rows, of `count`, that any of `lanes` sees, widened to whole register tiles.
inline Range seen_by(Range lanes, Band band, int64_t count) {
  return widened({lanes.begin + band.low, lanes.end + band.high}, kTileRows, {0, count});
}

// Which scores of a block count.
class Mask {
 public:
  Mask(Range lanes, Range rows, Band band)
      : rows_(size(rows)),
        lowest_(bounded(rows.begin - lanes.begin - band.high)),
        highest_(bounded(rows.begin - lanes.begin - band.low)),
        hides_(lowest_ > 1 - rows_ || highest_ < size(lanes) - 1 || rows_ % kTileRows != 0) {}

  // Whether any score is hidden, counting those in the rows that fill the last register tile.
  bool hides() const { return hides_; }

  // `x`, the vector that starts at `lane` of `row`, with `hidden` in place of what is hidden.
  VITOPS_INLINE Vec apply(Vec x, int64_t row, int64_t lane, float hidden) const {
    if (row >= rows_) return splat(hidden);
    const Ints distance = lane_numbers() + int32_t(lane - row);
    x = distance < lowest_ ? splat(hidden) : x;
    return distance > highest_ ? splat(hidden) : x;
  }

 private:
  static int32_t bounded(int64_t distance) { return most(INT32_MIN, least(distance, INT32_MAX)); }

  int64_t rows_;
  int32_t lowest_, highest_;  // of lane - row, where a score counts
  bool hides_;
};

}  // namespace
}  // namespace vitops
