// Attention's forward pass, with an online softmax.
//
// A tile of queries lies across the lanes, so the softmax needs no horizontal reduction and a head needs no padding.
// Keys and values are packed a panel at a time, and meet each tile a block at a time. Blocks start at fixed places
// in a segment and lanes never mix, so a result does not depend on how the work was cut into pieces.
#pragma once

#include <float.h>

#include "band.h"
#include "packing.h"

namespace vitops {
namespace {

// A tile of queries, and its softmax so far. Each is [...][kTile].
struct QueryTile {
  float *queries, *sums, *highest, *total;
};

// A block of packed keys and values.
struct KeyBlock {
  Scalars keys, values;
  int64_t count, key_words, value_size;
};

// scores[key][query], and each query's highest.
template <class Format, int kWidth>
__attribute__((noinline)) void score(float* scores, float* highest, const float* queries, const KeyBlock& block) {
  const Scalars keys = {block.keys.words, block.keys.row_stride, 1};
  multiply<Format, kWidth>(keys, {queries, kTile}, block.count, block.key_words, [&](int64_t key, auto& sums) VITOPS_LAMBDA {
    VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
      Vec high = load(highest + i * kLanes);
      VITOPS_UNROLL for (int row = 0; row < kTileRows; ++row) {
        store(scores + (key + row) * kTile + i * kLanes, sums[row][i]);
        high = max(high, sums[row][i]);
      }
      store(highest + i * kLanes, high);
    }
  });
}

// Hides scores in one vector of lanes. Returns the highest of `high` and those that remain.
inline Vec hide(float* scores, int64_t keys, int64_t lane, Mask mask, Vec high) {
  for (int64_t key = 0; key < round_up(keys, kTileRows); ++key) {
    Vec kept = mask.apply(load(scores + key * kTile + lane), key, lane, -kInfinity);
    store(scores + key * kTile + lane, kept);
    high = max(high, kept);
  }
  return high;
}

// Turns one vector of lanes from scores into weights, in place and in `Format`. Returns their sum before rounding.
template <class Format, class Fit>
__attribute__((noinline)) Vec exponentiate(float* scores, int64_t keys, Vec highest, Vec log2_scale) {
  Vec total = {};
  float* weights = scores;
  for (int64_t key = 0; key < keys; key += kTileRows) {
    Vec x[kTileRows];
    VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) x[i] = (load(scores + (key + i) * kTile) - highest) * log2_scale;
    exp2<Fit>(x);
    total += (x[0] + x[1]) + (x[2] + x[3]);
    VITOPS_UNROLL for (int i = 0; i < kTileRows; i += Format::kPerWord, weights += kTile) {
      store(weights, Format::join_down(x + i));
    }
  }
  return total;
}

// sums[channel][query] = sums * decay + the block's weighted values. With no `decay`, the old sums are not read.
template <class Format, int kWidth>
__attribute__((noinline)) void accumulate(float* sums, const float* decay, const float* weights, const KeyBlock& block) {
  const Scalars values = {block.values.words, 1, block.values.step_stride};
  const int64_t steps = divide_up(block.count, Format::kPerWord);
  multiply<Format, kWidth>(values, {weights, kTile}, block.value_size, steps, [&](int64_t channel, auto& part) VITOPS_LAMBDA {
    VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
      VITOPS_UNROLL for (int row = 0; row < kTileRows; ++row) {
        float* sum = sums + (channel + row) * kTile + i * kLanes;
        store(sum, decay ? fma(load(sum), load(decay + i * kLanes), part[row][i]) : part[row][i]);
      }
    }
  });
}

template <class T, class Format, class Fit>
class ForwardPass {
 public:
  static int64_t bytes(const Forward& call, const Extent& extent) {
    return ForwardPass(call, extent, nullptr).arena_.bytes();
  }

  static void run(const Forward& call, const Extent& extent, const ForwardPiece& piece, char* scratch) {
    ForwardPass(call, extent, scratch).attend(*piece.segment, piece.head, piece.queries);
  }

 private:
  using Pack = Packer<T, Format>;
  static constexpr int64_t kBlock = Format::kBlock;
  // Half of the smallest second-level cache in common use.
  static constexpr int64_t kPanelBytes = 256 << 10;

  ForwardPass(const Forward& call, const Extent& extent, char* scratch)
      : call_(call), arena_(scratch), pack_(arena_, most(call.head_size, call.value_size)) {
    key_stride_ = row_stride(Pack::words(call.head_size));
    value_stride_ = row_stride(call.value_size);
    const int64_t block_bytes = (kBlock * key_stride_ + Pack::words(kBlock) * value_stride_) * sizeof(float);
    panel_ = most(kPanelBytes / block_bytes, 1) * kBlock;
    const int64_t keys = least(panel_, round_up(extent.keys, kTileRows));
    keys_ = arena_.take(keys * key_stride_);
    values_ = arena_.take(Pack::words(keys) * value_stride_);
    scores_ = arena_.take(kBlock * kTile);
    tile_words_ = Pack::tile_words(call.head_size) + sums_words(call.value_size) + 2 * kTile;
    tiles_ = arena_.take((extent.keys > panel_ ? divide_up(extent.queries, kTile) : 1) * tile_words_);
    // The highest score is found before scaling, so the scale's sign goes into the queries.
    const double magnitude = __builtin_fabs(call.scale);
    sign_ = magnitude < FLT_MIN ? 0 : call.scale < 0 ? -1 : 1;
    scale_ = sign_ == 0 ? 1 : magnitude;
    log2_scale_ = sign_ == 0 ? 1 : magnitude * kLog2E;
  }

  void attend(const Segment& segment, int64_t head, Range queries) {
    const int64_t key_head = head / (call_.heads / call_.key_heads);
    const Source<T> q(call_.q, segment.first_query, head, call_.head_size, call_.tables);
    const Source<T> k(call_.k, segment.first_key, key_head, call_.head_size, call_.tables);
    const Source<T> v(call_.v, segment.first_key, key_head, call_.value_size);
    each_part(seen_by(queries, segment.band, segment.keys), panel_, [&](Range panel) {
      pack_.along(keys_, key_stride_, k, panel);
      pack_.down(values_, value_stride_, v, panel);
      each_part(queries, kTile, [&](Range lanes) {
        const Range seen = seen_by(lanes, segment.band, segment.keys), keys = overlap(seen, panel);
        if (size(keys) <= 0) return;
        // With one panel, each tile is done before the next starts, and takes its place in the cache.
        const QueryTile tile = tile_at(segment.keys > panel_ ? (lanes.begin - queries.begin) / kTile : 0);
        if (keys.begin == seen.begin) start(tile, q, lanes);
        each_part(keys, kBlock, [&](Range rows) {
          const KeyBlock block = block_at(rows.begin - panel.begin, size(rows));
          meet(tile, size(lanes), block, Mask(lanes, rows, segment.band), rows.begin == seen.begin);
        });
        if (keys.end == seen.end) finish(tile, segment, head, lanes);
      });
    });
  }

  QueryTile tile_at(int64_t index) const {
    float* highest = tiles_ + index * tile_words_;
    float* queries = highest + 2 * kTile;
    return {queries, queries + Pack::tile_words(call_.head_size), highest, highest + kTile};
  }

  KeyBlock block_at(int64_t first, int64_t count) const {
    return {{keys_ + first * key_stride_, key_stride_, 1},
            {values_ + Pack::words(first) * value_stride_, 1, value_stride_},
            count,
            Pack::words(call_.head_size),
            call_.value_size};
  }

  void start(QueryTile tile, const Source<T>& q, Range lanes) const {
    pack_.columns(tile.queries, q, lanes);
    if (sign_ != 1) {
      constexpr uint32_t kSignBits = Format::kPerWord == 1 ? 0x80000000 : 0x80008000;
      for (float* at = tile.queries; at < tile.sums; at += kLanes) {
        store(at, sign_ == 0 ? Vec{} : (Vec)((Bits)load(at) ^ kSignBits));
      }
    }
    for (int lane = 0; lane < kTile; lane += kLanes) {
      store(tile.highest + lane, splat(-FLT_MAX));  // finite: a query may see nothing of its tile's first block
      store(tile.total + lane, Vec{});
    }
  }

  void meet(QueryTile tile, int64_t queries, const KeyBlock& block, const Mask& mask, bool is_first) const {
    const int64_t width = divide_up(queries, kLanes);
    const Vec log2_scale = splat(log2_scale_);
    alignas(Vec) float highest[kTile], decay[kTile];
    memcpy(highest, tile.highest, sizeof highest);
    with_width(width, [&](auto kWidth) { score<Format, kWidth>(scores_, highest, tile.queries, block); });
    for (int64_t lane = 0; lane < queries; lane += kLanes) {
      const Vec before = load(tile.highest + lane);
      const Vec high = mask.hides() ? hide(scores_, block.count, lane, mask, before) : load(highest + lane);
      Vec factor[] = {(before - high) * log2_scale};
      exp2<FineExp>(factor);
      const Vec total = exponentiate<Format, Fit>(scores_ + lane, block.count, high, log2_scale);
      store(tile.total + lane, fma(load(tile.total + lane), factor[0], total));
      store(tile.highest + lane, high);
      store(decay + lane, factor[0]);
    }
    with_width(width, [&](auto kWidth) {
      accumulate<Format, kWidth>(tile.sums, is_first ? nullptr : decay, scores_, block);
    });
  }

  void finish(QueryTile tile, const Segment& segment, int64_t head, Range lanes) const {
    alignas(Vec) float factors[kTile], lse[kTile];
    for (int64_t lane = 0; lane < size(lanes); lane += kLanes) {
      const Vec total = load(tile.total + lane);
      store(factors + lane, 1 / total);
      // The product is rounded before the sum, as the backward pass rounds each score.
      store(lse + lane, load(tile.highest + lane) * scale_ + log(total));
    }
    memcpy(call_.lse + head * call_.tokens + segment.first_query + lanes.begin, lse, size(lanes) * sizeof(float));
    const Target<T> out(call_.out, segment.first_query, head, call_.heads, call_.value_size);
    unpack_columns(out, lanes, tile.sums, factors);
  }

  const Forward& call_;
  Arena arena_;
  Pack pack_;
  int64_t key_stride_, value_stride_, panel_, tile_words_;
  float *keys_, *values_, *scores_, *tiles_;
  int sign_;
  float scale_, log2_scale_;
};

}  // namespace
}  // namespace vitops
