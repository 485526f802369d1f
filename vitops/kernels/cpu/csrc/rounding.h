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

// The Hadamard transform of one vector's lanes.
template <int kDistance = 1>
VITOPS_INLINE Vec mix_lanes(Vec x) {
  const Vec signs = (lane_numbers() & kDistance) != 0 ? splat(-1) : splat(1);
  x = fma(x, signs, shuffle<Swap<kDistance>>(x, x));
  if constexpr (2 * kDistance < kLanes) x = mix_lanes<2 * kDistance>(x);
  return x;
}

// The Hadamard transform of each kCount vectors that lie `distance` apart.
template <int kCount>
VITOPS_INLINE void mix_vectors(float* row, int64_t width, int64_t distance) {
  for (float* group = row; group < row + width; group += kCount * distance) {
    for (float* first = group; first < group + distance; first += kLanes) {
      Vec x[kCount];
      VITOPS_UNROLL for (int i = 0; i < kCount; ++i) x[i] = load(first + i * distance);
      VITOPS_UNROLL for (int step = 1; step < kCount; step *= 2) {
        VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
          if (i & step) continue;
          const Vec a = x[i], b = x[i | step];
          x[i] = a + b;
          x[i | step] = a - b;
        }
      }
      VITOPS_UNROLL for (int i = 0; i < kCount; ++i) store(first + i * distance, x[i]);
    }
  }
}

// The highest lane, or NaN or infinity if every lane is one of those.
template <int kDistance = 1>
VITOPS_INLINE float highest_lane(Vec x) {
  if constexpr (kDistance < kLanes) return highest_lane<2 * kDistance>(max(x, shuffle<Swap<kDistance>>(x, x)));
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
      pass.mix_within_blocks(static_cast<const T*>(call.x) + token * call.stride);
      pass.round(token, pass.mix_blocks());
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
    for (int64_t turn = 0; turn < blocks_; ++turn) {
      const double angle = 2 * M_PI * turn / blocks_;
      const float entry = (cos(angle) + sin(angle)) / sqrt(double(call_.width));
      for (int64_t i = 0; i < blocks_ * blocks_; ++i) {
        if (i / blocks_ * (i % blocks_) % blocks_ == turn) hartley_[i] = entry;
      }
    }
  }

  void mix_within_blocks(const T* x) const {
    const int64_t channels = call_.channels, width = call_.width, block = block_;
    float *const row = row_, *const signs = signs_;
    int64_t at = 0;
    for (; at + kLanes <= channels; at += kLanes) {
      // The next row's start is no continuation of this one's for a hardware prefetcher, since the other passes come
      // between.
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(x + at) + call_.stride * sizeof(T)));
      store(row + at, mix_lanes(load(x + at) * load(signs + at)));
    }
    for (; at < width; at += kLanes) {
      store(row + at, at < channels ? mix_lanes(load(x + at, FirstLanes{channels - at}) * load(signs + at)) : Vec{});
    }
    int64_t distance = kLanes;
    for (; 8 * distance <= block; distance *= 8) mix_vectors<8>(row, width, distance);
    if (4 * distance == block) mix_vectors<4>(row, width, distance);
    if (2 * distance == block) mix_vectors<2>(row, width, distance);
  }

  Extremes mix_blocks() const { return block_ >= 4 * kLanes ? mix_blocks_by<4>() : mix_blocks_by<1>(); }

  template <int kCount>
  Extremes mix_blocks_by() const {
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
    return {highest_lane(-low[0]), highest_lane(high[0])};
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
