// The matrix product that attention's kernels are made of.
//
// Operands are 32-bit words, typed as float. A Format says what a word holds: one float32, or kPerWord narrower
// numbers that are neighbours along the dimension that is summed.
#pragma once

#include "lookahead.h"

namespace vitops {
namespace {

// The register tile is kTileRows x kTileVectors sums. Four divides every usual head size.
constexpr int kTileRows = 4;
constexpr int kTile = kTileVectors * kLanes;

struct Float32Words {
  static constexpr int kPerWord = 1;
  // Rows that meet a tile at a time: as many as keep their scores within half of a 32 KB cache.
  static constexpr int kBlock = kTile > 32 ? 64 : 128;

  static VITOPS_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }

  // Words that run along a row.
  template <class T>
  static VITOPS_INLINE void copy_along(float* words, const T* row, int64_t count) {
    each_vector(count, [&](int64_t at, auto lanes) VITOPS_LAMBDA { store(words + at, load(row + at, lanes), lanes); });
  }
  static VITOPS_INLINE void store_along(float* words, Vec x) { store(words, x); }

  // Words that run down kPerWord rows, of which the first `rows` exist.
  template <class T>
  static VITOPS_INLINE void copy_down(float* words, const T* row, int64_t, int64_t, int64_t count) {
    copy_along(words, row, count);
  }
  static VITOPS_INLINE Vec join_down(const Vec* rows) { return rows[0]; }
};

// The operand that is read a word at a time, and broadcast.
struct Scalars {
  const float* words;
  int64_t row_stride, step_stride;

  Scalars from(int64_t step) const { return {words + step * step_stride, row_stride, step_stride}; }
};

// The operand that is read a vector at a time.
struct Vectors {
  const float* words;
  int64_t step_stride;

  Vectors from(int64_t step) const { return {words + step * step_stride, step_stride}; }
};

// sums[row][lane] = the sum over `steps` of a[row][step] * b[step][lane], for kWidth vectors of lanes.
// `finish(first row, sums)` takes each kTileRows rows, so rows past the last are read and summed too.
template <class Format, int kWidth, class Finish>
VITOPS_INLINE void multiply(Scalars a, Vectors b, int64_t rows, int64_t steps, Lookahead& ahead, Finish finish) {
  for (int64_t first = 0; first < rows; first += kTileRows) {
    ahead.step();
    Vec sums[kTileRows][kWidth];
    VITOPS_UNROLL for (int row = 0; row < kTileRows; ++row) {
      VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) sums[row][i] = Vec{};
    }
    const float *scalars = a.words + first * a.row_stride, *vectors = b.words;
    if (steps <= 0) __builtin_unreachable();
#pragma GCC unroll 4
    for (int64_t step = 0; step < steps; ++step) {
      Vec columns[kWidth];
      VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) columns[i] = load(vectors + i * kLanes);
      VITOPS_UNROLL for (int row = 0; row < kTileRows; ++row) {
        Vec scalar = splat(scalars[row * a.row_stride]);
        VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
          sums[row][i] = Format::multiply_add(columns[i], scalar, sums[row][i]);
        }
      }
      scalars += a.step_stride;
      vectors += b.step_stride;
    }
    finish(first, sums);
  }
}

// Calls `body` with `width`, from 1 to kTileVectors, as a compile-time constant.
template <int kWidth = kTileVectors, class Body>
VITOPS_INLINE void with_width(int64_t width, Body body) {
  if constexpr (kWidth > 1) {
    if (width < kWidth) return with_width<kWidth - 1>(width, body);
  }
  body(std::integral_constant<int, kWidth>{});
}

// A result, [row][lane], that is written or added to.
struct Sums {
  float* data;
  int64_t stride;
  bool add;
};

struct Shape {
  int64_t rows, lanes, steps;
};

template <class Format, int kWidth, bool kAdd>
__attribute__((noinline)) void product_of_width(Sums to, Scalars a, Vectors b, int64_t rows, int64_t steps,
                                                Lookahead& ahead) {
  multiply<Format, kWidth>(a, b, rows, steps, ahead, [&](int64_t first, auto& sums) VITOPS_LAMBDA {
    VITOPS_UNROLL for (int row = 0; row < kTileRows; ++row) {
      VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
        float* at = to.data + (first + row) * to.stride + i * kLanes;
        store(at, kAdd ? load(at) + sums[row][i] : sums[row][i]);
      }
    }
  });
}

// The product for any number of lanes, summed in runs of up to `run` steps.
template <class Format>
void product(Sums to, Scalars a, Vectors b, Shape shape, int64_t run, Lookahead& ahead) {
  int64_t vectors = divide_up(shape.lanes, kLanes);
  for (int64_t parts = divide_up(vectors, kTileVectors); parts > 0; --parts) {
    // As even as possible: a narrow register tile waits on its own sums.
    const int64_t width = parts == 1 ? vectors : divide_up(vectors, parts);
    for (int64_t step = 0; step < shape.steps; step += run) {
      with_width(width, [&](auto kWidth) {
        (to.add || step ? product_of_width<Format, kWidth, true>
                        : product_of_width<Format, kWidth, false>)(to, a.from(step), b.from(step), shape.rows,
                                                                   least(run, shape.steps - step), ahead);
      });
    }
    to.data += width * kLanes;
    b.words += width * kLanes;
    vectors -= width;
  }
}

// The core's peak: independent chains of the product's instruction, with no loads.
template <class Format>
int64_t spin(int64_t rounds) {
  constexpr int kChains = kTileRows * kTileVectors;
  volatile float unknown = 0;
  Vec sums[kChains], factor = splat(unknown);
  VITOPS_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = splat(unknown);
  for (int64_t round = 0; round < rounds; ++round) {
    VITOPS_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = Format::multiply_add(factor, sums[i], sums[i]);
  }
  VITOPS_UNROLL for (int i = 0; i < kChains; ++i) { [[maybe_unused]] volatile Vec used = sums[i]; }
  return rounds * kChains * kLanes * Format::kPerWord * 2;
}

}  // namespace
}  // namespace vitops
