// Attention of a few queries over a cache, which is read once and where it lies.
//
// A piece is some keys of one key head, with every query of the heads that share it. It leaves each query's largest
// score, sum of weights and weighted sum of values, which `join` then merges.
#pragma once

#include "dots.h"
#include "elementary.h"
#include "rounding.h"

namespace vitops {
namespace {

template <class T, class Format, class Precision>
class CachedPass {
 public:
  static int64_t bytes(const Cached& call) { return CachedPass(call, nullptr).arena_.bytes(); }

  static void run(const Cached& call, const CachedPiece& piece, char* scratch) {
    const CachedPass pass(call, scratch);
    const int64_t floats = partial_floats(call);
    if (call.mask.data && !pass.read_mask(piece)) {
      for (int64_t row = 0; row < pass.rows_; ++row) piece.partials[row * floats + 1] = 0;
      return;
    }
    pass.score(piece);
    for (int64_t row = 0; row < pass.rows_; ++row) pass.weigh(piece, row, piece.partials + row * floats);
    pass.sum_values(piece);
  }

  // One query's output, from `count` partial results that lie `stride` floats apart.
  static void join(const Cached& call, float* partials, int64_t count, int64_t stride, int64_t query) {
    T* const out = static_cast<T*>(call.out) + query * call.value_size;
    float top = -kInfinity, total = 0;
    auto each_share = [&](auto body) VITOPS_LAMBDA {
      for (float* each = partials; each < partials + count * stride; each += stride) {
        if (each[1] != 0) body(each);
      }
    };
    each_share([&](const float* each) VITOPS_LAMBDA { top = each[0] > top ? each[0] : top; });
    each_share([&](float* each) VITOPS_LAMBDA {
      each[0] = expf(each[0] - top);  // From here on, it is the piece's factor.
      total += each[0] * each[1];
    });
    each_vector(call.value_size, [&](int64_t at, auto lanes) VITOPS_LAMBDA {
      Vec sum = {};
      each_share([&](const float* each) VITOPS_LAMBDA { sum = fma(splat(each[0]), load(each + 2 + at, lanes), sum); });
      store(out + at, total == 0 ? Vec{} : sum / total, lanes);
    });
  }

 private:
  using Dot = DotFor<T, Format>;
  // The sums of a register tile of values are queries by vectors of channels.
  static constexpr int kMostRows = kLanes == 16 ? 6 : 3, kVectors = 4;

  CachedPass(const Cached& call, char* scratch)
      : call_(call),
        arena_(scratch),
        group_(call.heads / call.key_heads),
        rows_(call.queries * group_),
        queries_(arena_, rows_, call.head_size),
        scores_(arena_.take(rows_ * kCachedKeys)),
        added_(arena_.take(call.mask.data ? rows_ * kCachedKeys : 0)) {}

  static const T* at(const Batched& x, int64_t row, int64_t token, int64_t head) {
    return static_cast<const T*>(x.data) + row * x.batch_stride + token * x.token_stride + head * x.head_stride;
  }

  // Finds what the mask adds to each score. Returns whether any key is seen.
  bool read_mask(const CachedPiece& piece) const {
    const Batched& mask = call_.mask;
    bool is_seen = false;
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t head = piece.key_head * group_ + row % group_, count = size(piece.keys);
      const int64_t first =
          piece.row * mask.batch_stride + row / group_ * mask.token_stride + head * mask.head_stride + piece.keys.begin;
      float* const to = added_ + row * kCachedKeys;
      if (row % group_ && !mask.head_stride) {
        memcpy(to, to - kCachedKeys, count * sizeof(float));
        continue;
      }
      if (call_.mask_bytes == 1) {
        constexpr float kAdded[] = {-kInfinity, 0};
        for (int64_t key = 0; key < count; ++key) to[key] = kAdded[static_cast<const char*>(mask.data)[first + key] != 0];
      } else if (call_.mask_bytes == sizeof(T)) {
        Float32Words::copy_along(to, static_cast<const T*>(mask.data) + first, count);
      } else {
        memcpy(to, static_cast<const float*>(mask.data) + first, count * sizeof(float));
      }
      for (int64_t key = 0; key < count && !is_seen; ++key) is_seen = to[key] != -kInfinity;
    }
    return is_seen;
  }

  void score(const CachedPiece& piece) const {
    for (int64_t row = 0; row < rows_; ++row) {
      queries_.set(row, at(call_.q, piece.row, row / group_, piece.key_head * group_ + row % group_));
    }
    const T* const keys = at(call_.k, piece.row, piece.keys.begin, piece.key_head);
    queries_.meet(keys, call_.k.token_stride, size(piece.keys), scores_, kCachedKeys);
  }

  // In place, from a row's products to its weights.
  void weigh(const CachedPiece& piece, int64_t row, float* partial) const {
    const int64_t count = size(piece.keys), own = piece.end - call_.queries + row / group_ - piece.keys.begin;
    const int32_t low = call_.left < 0 ? 0 : least(most(own - call_.left, 0), count);
    const int32_t high = call_.right < 0 ? count : most(least(own + call_.right + 1, count), 0);
    const float scale = call_.scale, cap = call_.softcap;
    float* const scores = scores_ + row * kCachedKeys;
    const float* const added = call_.mask.data ? added_ + row * kCachedKeys : nullptr;
    // The first values arrive meanwhile.
    const T* const values = at(call_.v, piece.row, piece.keys.begin, piece.key_head);
    Vec tops = splat(-kInfinity), total = {};
    for (int32_t key = 0; key < count; key += kLanes) {
      if (row < 4) prefetch(values, (key / kLanes + row * kCachedKeys / kLanes) * (kCacheLine / sizeof(T)));
      Vec x[1] = {load(scores + key) * scale};
      if (cap) {
        x[0] /= cap;
        Exponential(2).tanh_of_half(x);
        x[0] *= cap;
      }
      if (added) x[0] += load(added + key);
      const Ints keys = lane_numbers() + key;
      const Vec seen = (keys >= low) & (keys < high) ? x[0] : splat(-kInfinity);
      store(scores + key, seen);
      tops = max(seen, tops);
    }
    const float top = fold_lanes(tops, [](Vec a, Vec b) VITOPS_LAMBDA { return max(a, b); });
    for (int64_t key = 0; key < count; key += kLanes) {
      const Vec seen = load(scores + key);
      Vec weights[1] = {seen - top};
      Exponential(1).apply<Precision>(weights);
      weights[0] = seen == -kInfinity ? Vec{} : weights[0];
      store(scores + key, weights[0]);
      total += weights[0];
    }
    partial[0] = top;
    partial[1] = fold_lanes(total, [](Vec a, Vec b) VITOPS_LAMBDA { return a + b; });
  }

  void sum_values(const CachedPiece& piece) const {
    const int64_t channels = call_.value_size, step = divide_up(rows_, divide_up(rows_, kMostRows));
    for (int64_t row = 0; row < rows_; row += step) {
      with_width<kMostRows>(least(step, rows_ - row), [&](auto kRows) {
        int64_t first = 0;
        for (; first + kVectors * kLanes <= channels; first += kVectors * kLanes) {
          sum_tile<kRows, kVectors>(piece, row, first, AllLanes{});
        }
        for (; channels >= kLanes && first < channels; first += kLanes) {
          sum_tile<kRows, 1>(piece, row, least(first, channels - kLanes), AllLanes{});
        }
        if (channels < kLanes) sum_tile<kRows, 1>(piece, row, 0, FirstLanes{channels});
      });
    }
  }

  template <int kRows, int kWidth, class Lanes>
  __attribute__((noinline)) void sum_tile(const CachedPiece& piece, int64_t first_row, int64_t channel, Lanes lanes) const {
    const int64_t stride = call_.v.token_stride, floats = partial_floats(call_);
    const T* const values = at(call_.v, piece.row, piece.keys.begin, piece.key_head) + channel;
    const float* const weights = scores_ + first_row * kCachedKeys;
    each_part({0, size(piece.keys)}, Precision::kIsSingle ? 32 : kCachedKeys, [&](Range run) VITOPS_LAMBDA {
      Vec sums[kRows][kWidth];
      VITOPS_UNROLL for (int row = 0; row < kRows; ++row) {
        VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) sums[row][i] = Vec{};
      }
      for (int64_t key = run.begin; key < run.end; ++key) {
        VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
          if (i * sizeof(T) * kLanes % kCacheLine == 0) prefetch<kFirstLevel>(values, (key + 32) * stride + i * kLanes);
          const Vec value = load(values + key * stride + i * kLanes, lanes);
          VITOPS_UNROLL for (int row = 0; row < kRows; ++row) {
            sums[row][i] = fma(splat(weights[row * kCachedKeys + key]), value, sums[row][i]);
          }
        }
      }
      VITOPS_UNROLL for (int row = 0; row < kRows; ++row) {
        VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
          float* const to = piece.partials + (first_row + row) * floats + 2 + channel + i * kLanes;
          store(to, run.begin ? load(to, lanes) + sums[row][i] : sums[row][i], lanes);
        }
      }
    });
  }

  const Cached& call_;
  Arena arena_;
  int64_t group_, rows_;
  FewRows<Dot> queries_;
  float *scores_, *added_;
};

}  // namespace
}  // namespace vitops
