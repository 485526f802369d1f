// The backward pass's arithmetic between its products: from scores to weights and to the scores' gradients.
#pragma once

#include "band.h"

namespace vitops {
namespace {

// A block of queries against a tile of keys. Each array is [query][key], kTile words wide.
struct Scores {
  float* weights;      // in: q . k; out: the softmax, in words that run down the queries
  float* grads;        // in: grad_out . v; out: the scores' gradients, in words that run down the queries
  float* grads_along;  // out: those again, in words that run along the keys. `grads` itself for float32 words
  float* derivatives;  // of each capped score by its scaled product. With no cap, this is `grads`, and is not used.

  Scores from(int64_t row) const {
    return {weights + row * kTile, grads + row * kTile, grads_along + row * kTile, derivatives + row * kTile};
  }
};

// A weight is exp(score - lse), and its score's gradient is weight * (grad_out . v - mean).
struct QueryTerms {
  float lse, mean;
};

// Stores a register tile's weights and gradients in `Format`.
template <class Format>
VITOPS_INLINE void store_words(Scores block, int64_t first, int64_t lane, const Vec* weights, const Vec* grads) {
  VITOPS_UNROLL for (int i = 0; i < kTileRows && Format::kPerWord > 1; ++i) {
    Format::store_along(block.grads_along + (first + i) * kTile + lane / Format::kPerWord, grads[i]);
  }
  VITOPS_UNROLL for (int i = 0; i < kTileRows; i += Format::kPerWord) {
    const int64_t at = uint64_t(first + i) / Format::kPerWord * kTile + lane;
    store(block.weights + at, Format::join_down(weights + i));
    store(block.grads + at, Format::join_down(grads + i));
  }
}

// For one vector of lanes.
template <class Format, class Precision, bool kMasked>
__attribute__((noinline)) void differentiate(Scores block, int64_t queries, int64_t lane, const QueryTerms* terms,
                                             float scale, Mask mask) {
  for (int64_t first = 0; first < queries; first += kTileRows, terms += kTileRows) {
    Vec weights[kTileRows], grads[kTileRows];
    VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) {
      Vec exponent = load(block.weights + (first + i) * kTile + lane) * scale - splat(terms[i].lse);
      weights[i] = min(Vec{}, kMasked ? mask.apply(exponent, first + i, lane, -kInfinity) : exponent);
    }
    Exponential(1).apply<Precision>(weights);
    VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) {
      grads[i] = weights[i] * (load(block.grads + (first + i) * kTile + lane) - splat(terms[i].mean));
      if (kMasked) grads[i] = mask.apply(grads[i], first + i, lane, 0);
    }
    store_words<Format>(block, first, lane, weights, grads);
  }
}

// Changed scores are differentiated in float32. This takes one vector of lanes back through the cap, and to `Format`.
template <class Format>
__attribute__((noinline)) void undo_change(Scores block, int64_t queries, int64_t lane, bool is_capped) {
  for (int64_t first = 0; first < queries && (is_capped || Format::kPerWord > 1); first += kTileRows) {
    Vec weights[kTileRows], grads[kTileRows];
    VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) {
      const int64_t at = (first + i) * kTile + lane;
      weights[i] = load(block.weights + at);
      grads[i] = load(block.grads + at);
      if (is_capped && first + i < queries) grads[i] *= load(block.derivatives + at);
    }
    store_words<Format>(block, first, lane, weights, grads);
  }
}

// With few keys, the rounding of lse and of out is most of a float32 gradient's error. It can be measured and taken
// out, because a query's weights should sum to one and its scores' gradients to `grad_lse`.
// `tiles` holds all of the query's `keys`, a tile every `tile_stride` words.
inline void refine(Scores tiles, int64_t tile_stride, int64_t keys, float grad_lse) {
  auto each_vector_of_keys = [&](auto body) VITOPS_LAMBDA {
    for (int64_t first = 0, at = 0; first < keys; first += kTile, at += tile_stride) {
      for (int64_t lane = 0; lane < least(kTile, keys - first); lane += kLanes) {
        body(tiles.weights + at + lane, tiles.grads + at + lane, keys - first - lane);
      }
    }
  };
  Vec weight_sums = {}, grad_sums = {};
  each_vector_of_keys([&](const float* weights, const float* grads, int64_t remaining) VITOPS_LAMBDA {
    const Ints is_key = lane_numbers() < int32_t(remaining);
    weight_sums += is_key ? load(weights) : Vec{};
    grad_sums += is_key ? load(grads) : Vec{};
  });
  double weight_sum = 0, grad_sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    weight_sum += weight_sums[lane];
    grad_sum += grad_sums[lane];
  }
  if (weight_sum == 0) return;  // huge scores, against an lse that another backend rounded differently
  const Vec gain = splat(1 / weight_sum - 1), shift = splat(grad_lse - grad_sum / weight_sum);
  each_vector_of_keys([&](float* weights, float* grads, int64_t) VITOPS_LAMBDA {
    const Vec weight = fma(load(weights), gain, load(weights));
    store(weights, weight);
    store(grads, fma(weight, shift, load(grads) * gain) + load(grads));
  });
}

}  // namespace
}  // namespace vitops
