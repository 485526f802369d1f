// Rotates a row, so that no channel stands out, and rounds it to 8 bits. kernels/int8.py defines the rotation.
#pragma once

#include <float.h>
#include <math.h>

#include "packing.h"

namespace vitops {
namespace {

template <int kDistance>
struct Swap {
  static constexpr int source(int lane) { return lane ^ kDistance; }
};

// The Hadamard transform of each vector's lanes. Several go in step, since one is a long chain of dependent steps.
template <int kDistance = 1, int kCount>
VITOPS_INLINE void mix_lanes(Vec (&x)[kCount]) {
  const Vec signs = (lane_numbers() & kDistance) != 0 ? splat(-1) : splat(1);
  VITOPS_UNROLL for (int i = 0; i < kCount; ++i) x[i] = fma(x[i], signs, shuffle<Swap<kDistance>>(x[i], x[i]));
  if constexpr (2 * kDistance < kLanes) mix_lanes<2 * kDistance>(x);
}

// The Hadamard transform across the vectors.
template <int kStep = 1, int kCount>
VITOPS_INLINE void mix_vectors(Vec (&x)[kCount]) {
  if constexpr (kStep < kCount) {
    VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
      if (i & kStep) continue;
      const Vec a = x[i], b = x[i | kStep];
      x[i] = a + b;
      x[i | kStep] = a - b;
    }
    mix_vectors<2 * kStep>(x);
  }
}

// That, in place, for each kCount vectors that lie `distance` apart.
template <int kCount>
VITOPS_INLINE void mix_at_distance(float* row, int64_t width, int64_t distance) {
  for (float* group = row; group < row + width; group += kCount * distance) {
    for (float* first = group; first < group + distance; first += kLanes) {
      Vec x[kCount];
      VITOPS_UNROLL for (int i = 0; i < kCount; ++i) x[i] = load(first + i * distance);
      mix_vectors(x);
      VITOPS_UNROLL for (int i = 0; i < kCount; ++i) store(first + i * distance, x[i]);
    }
  }
}

template <int kDistance = 1, class Join>
VITOPS_INLINE float fold_lanes(Vec x, Join join) {
  if constexpr (kDistance < kLanes) return fold_lanes<2 * kDistance>(join(x, shuffle<Swap<kDistance>>(x, x)), join);
  return x[0];
}

template <class T>
class RoundingPass {
 public:
  static int64_t bytes(const Rounding& call) { return RoundingPass(call, nullptr).arena_.bytes(); }

  static void run(const Rounding& call, Range tokens, char* scratch) {
    RoundingPass pass(call, scratch);
    pass.fill_tables();
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      pass.round(token, pass.block_ >= 8 * kLanes ? pass.rotate<8>(token) : pass.rotate<1>(token));
    }
  }

 private:
  struct Extremes {
    float below, above;  // how far the row reaches on each side of zero
  };

  RoundingPass(const Rounding& call, char* scratch)
      : call_(call), arena_(scratch), block_(call.width & -call.width), blocks_(call.width / block_) {
    signs_ = arena_.take(call.width);
    row_ = arena_.take(call.width);
    rotated_ = arena_.take(call.width);
    hartley_ = arena_.take(blocks_ * blocks_);
  }

  void fill_tables() const {
    for (int64_t at = 0; at < call_.width; at += kLanes) {
      Bits hash = ((Bits)lane_numbers() + uint32_t(at)) * 0x4f1bbcdd;
      hash = (hash ^ hash >> 15) * 0x2c1b3c6d;
      store(signs_ + at, (Vec)((hash & 0x80000000) | (Bits)splat(1)));
    }
    float by_turn[16];
    for (int turn = 0; turn < blocks_; ++turn) {
      const double angle = 2 * M_PI * turn / blocks_;
      by_turn[turn] = (cos(angle) + sin(angle)) / sqrt(double(call_.width));
    }
    for (int to = 0; to < blocks_; ++to) {
      for (int from = 0; from < blocks_; ++from) hartley_[to * blocks_ + from] = by_turn[to * from % blocks_];
    }
  }

  // kCount vectors at a time, which divide a block.
  template <int kCount>
  Extremes rotate(int64_t token) const {
    const T* x = static_cast<const T*>(call_.x) + token * call_.stride;
    call_.norm_weight ? mix_within_blocks<kCount>(normalised(x), x) : mix_within_blocks<kCount>(x, x);
    return mix_blocks<(kCount + 1) / 2>();
  }

  // The layer norm of a row.
  const float* normalised(const T* x) const {
    const int64_t channels = call_.channels, whole = round_down(channels, kLanes);
    auto mean_of = [&](auto term) VITOPS_LAMBDA {
      Vec sums[2] = {};
      if (whole < channels) {
        sums[0] =
            lane_numbers() < int32_t(channels - whole) ? term(load(x + whole, FirstLanes{channels - whole})) : Vec{};
      }
      for (int64_t at = 0; at < whole; at += kLanes) {
        const Vec next = sums[0] + term(load(x + at));  // two sums take turns, so that neither waits
        sums[0] = sums[1];
        sums[1] = next;
      }
      return fold_lanes(sums[0] + sums[1], [](Vec a, Vec b) VITOPS_LAMBDA { return a + b; }) / channels;
    };
    const float mean = mean_of([](Vec value) VITOPS_LAMBDA { return value; });
    const float variance = mean_of([=](Vec value) VITOPS_LAMBDA { return (value - mean) * (value - mean); });
    const float factor = 1 / sqrtf(variance + float(call_.epsilon));
    const T* const weight = static_cast<const T*>(call_.norm_weight);
    const T* const bias = static_cast<const T*>(call_.norm_bias);
    float* const to = rotated_;
    each_vector(channels, [&](int64_t at, auto lanes) VITOPS_LAMBDA {
      store(to + at, fma((load(x + at, lanes) - mean) * factor, load(weight + at, lanes), load(bias + at, lanes)),
            lanes);
    });
    return to;
  }

  // `given` is the caller's row, from which `x` comes.
  template <int kCount, class Value>
  void mix_within_blocks(const Value* x, const T* given) const {
    const int64_t channels = call_.channels, width = call_.width, stride = call_.stride, block = block_;
    const int64_t whole = round_down(channels, kCount * kLanes);
    float *const row = row_, *const signs = signs_;
    auto mix_first = [&](const Value* from, int64_t at) VITOPS_LAMBDA {
      Vec group[kCount];
      VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
        prefetch(given, 2 * stride + at + i * kLanes);  // it arrives during the other passes
        group[i] = load(from + i * kLanes) * load(signs + at + i * kLanes);
      }
      mix_lanes(group);
      mix_vectors(group);
      VITOPS_UNROLL for (int i = 0; i < kCount; ++i) store(row + at + i * kLanes, group[i]);
    };
    for (int64_t at = 0; at < whole; at += kCount * kLanes) mix_first(x + at, at);
    for (int64_t at = whole; at < width; at += kCount * kLanes) {
      Value padded[kCount * kLanes] = {};
      if (at < channels) memcpy(padded, x + at, (channels - at) * sizeof(Value));
      mix_first(padded, at);
    }
    int64_t distance = kCount * kLanes;
    for (; 8 * distance <= block; distance *= 8) mix_at_distance<8>(row, width, distance);
    if (4 * distance == block) mix_at_distance<4>(row, width, distance);
    if (2 * distance == block) mix_at_distance<2>(row, width, distance);
  }

  template <int kCount>
  Extremes mix_blocks() const {
    const int64_t block = block_, blocks = blocks_;
    const float *const row = row_, *const hartley = hartley_;
    float* const rotated = rotated_;
    Vec low[kCount] = {}, high[kCount] = {};
    for (int64_t at = 0; at < block; at += kCount * kLanes) {
      for (int64_t to = 0; to < blocks; ++to) {
        Vec sums[kCount] = {};
        for (int64_t from = 0; from < blocks; ++from) {
          const Vec entry = splat(hartley[to * blocks + from]);
          VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
            sums[i] = fma(load(row + from * block + at + i * kLanes), entry, sums[i]);
          }
        }
        VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
          store(rotated + to * block + at + i * kLanes, sums[i]);
          low[i] = min(low[i], sums[i]);
          high[i] = max(high[i], sums[i]);
        }
      }
    }
    VITOPS_UNROLL for (int i = 1; i < kCount; ++i) {
      low[0] = min(low[0], low[i]);
      high[0] = max(high[0], high[i]);
    }
    // After mixing, one value that is not finite has spread to every lane.
    auto higher = [](Vec a, Vec b) VITOPS_LAMBDA { return max(a, b); };
    return {fold_lanes(-low[0], higher), fold_lanes(high[0], higher)};
  }

  void round(int64_t token, Extremes extremes) const {
    constexpr float kLeastSpan = 1e-30f, kShift = 0x1.8p23f;  // adding kShift rounds, into the lowest bits
    const int64_t width = call_.width;
    uint8_t* const codes = call_.codes + token * width;
    const float span = fabsf(extremes.below) + fabsf(extremes.above);
    if (!(span <= FLT_MAX)) {
      call_.scales[token] = NAN;
      call_.zero_points[token] = 0;
      memset(codes, 0, width);
      return;
    }
    const float scale = (span < kLeastSpan ? kLeastSpan : span) / 255, shifted_zero = extremes.below / scale + kShift;
    call_.scales[token] = scale;
    call_.zero_points[token] = uint8_t(shifted_zero - kShift);
    const Vec factor = splat(1 / scale), zero = splat(shifted_zero);
    const float* const rotated = rotated_;
#pragma GCC unroll 4
    for (int64_t at = 0; at < width; at += kLanes) {
      const Vec code = max(splat(kShift), min(splat(kShift + 255), fma(load(rotated + at), factor, zero)));
      store_low_bytes(codes + at, (Bits)code);
    }
  }

  const Rounding& call_;
  Arena arena_;
  int64_t block_, blocks_;
  float *signs_, *row_, *rotated_, *hartley_;
};

}  // namespace
}  // namespace vitops
