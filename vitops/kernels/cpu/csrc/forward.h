// Attention's forward pass, with an online softmax.
//
// A tile of queries lies across the lanes, so the softmax needs no horizontal reduction and a head needs no padding.
// Keys and values are packed a panel at a time, and meet each tile a block at a time. Blocks start at fixed places
// in a segment and lanes never mix, so a result does not depend on how the work was cut into pieces.
#pragma once

#include <float.h>

#include "band.h"
#include "changes.h"
#include "grid_bias.h"

namespace vitops {
namespace {

// A tile of queries, and its softmax so far. Each is [...][kTile].
struct QueryTile {
  float *queries, *sums, *highest, *total, *tables;
};

// A block of packed keys and values.
struct KeyBlock {
  Scalars keys, values;
  int64_t count, key_words, value_size;
  int64_t run, early_words;  // a score is summed in runs, and these words come before the last
};

// scores[key][query], and each query's highest. With kAdd, `scores` holds the sum over earlier channels.
template <class Format, int kWidth, bool kAdd>
__attribute__((noinline)) void score(float* scores, float* highest, Scalars keys, Vectors queries, int64_t count,
                                     int64_t steps, Lookahead& ahead) {
  keys.step_stride = 1;  // as constants, these free a register each
  queries.step_stride = kTile;
  multiply<Format, kWidth>(keys, queries, count, steps, ahead, [&](int64_t key, auto& sums) VITOPS_LAMBDA {
    VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
      Vec high = load(highest + i * kLanes);
      VITOPS_UNROLL for (int row = 0; row < kTileRows; ++row) {
        float* at = scores + (key + row) * kTile + i * kLanes;
        const Vec sum = kAdd ? load(at) + sums[row][i] : sums[row][i];
        store(at, sum);
        high = max(high, sum);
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
template <class Format, class Precision>
__attribute__((noinline)) Vec exponentiate(float* scores, int64_t keys, Vec highest, Exponential exponential) {
  Vec total = {};
  float* weights = scores;
  for (int64_t key = 0; key < keys; key += kTileRows) {
    Vec x[kTileRows];
    VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) x[i] = load(scores + (key + i) * kTile) - highest;
    exponential.apply<Precision>(x);
    total += (x[0] + x[1]) + (x[2] + x[3]);
    VITOPS_UNROLL for (int i = 0; i < kTileRows; i += Format::kPerWord, weights += kTile) {
      store(weights, Format::join_down(x + i));
    }
  }
  return total;
}

// sums[channel][query] = sums * decay + the block's weighted values. With no `decay`, the old sums are not read.
template <class Format, int kWidth>
__attribute__((noinline)) void accumulate(float* sums, const float* decay, const float* weights, const KeyBlock& block,
                                          Lookahead& ahead) {
  const Scalars values = {block.values.words, 1, block.values.step_stride};
  const int64_t steps = divide_up(block.count, Format::kPerWord);
  multiply<Format, kWidth>(
      values, {weights, kTile}, block.value_size, steps, ahead, [&](int64_t channel, auto& part) VITOPS_LAMBDA {
        VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
          VITOPS_UNROLL for (int row = 0; row < kTileRows; ++row) {
            float* sum = sums + (channel + row) * kTile + i * kLanes;
            store(sum, decay ? fma(load(sum), load(decay + i * kLanes), part[row][i]) : part[row][i]);
          }
        }
      });
}

template <class T, class Format, class Precision>
class ForwardPass {
 public:
  static int64_t bytes(const Forward& call, const Extent& extent) {
    return ForwardPass(call, extent, nullptr).arena_.bytes();
  }

  static void run(const Forward& call, const Extent& extent, const ForwardPiece& piece, const ForwardPiece* next,
                  char* scratch) {
    ForwardPass(call, extent, scratch).attend(piece, next);
  }

 private:
  using Pack = Packer<T, Format>;
  static constexpr int64_t kBlock = Format::kBlock;
  // Shares a 512 KB second-level cache with the tiles and with rows being fetched. 256 KB was 1% slower on Zen 3.
  static constexpr int64_t kPanelBytes = 192 << 10;

  // Smaller scales count as zero. `Exponential` divides by the scale.
  static constexpr double kLeastScale = 1e-36;
  static_assert(!Precision::kIsSingle || kStretch % kBlock == 0);

  ForwardPass(const Forward& call, const Extent& extent, char* scratch)
      : call_(call),
        arena_(scratch),
        pack_(arena_, most(call.head_size, call.value_size)),
        grid_(call, arena_),
        // The highest product is found before scaling, so the scale's sign goes into the queries.
        sign_(call.scale >= kLeastScale    ? 1
              : call.scale <= -kLeastScale ? -1
                                           : 0),
        scale_(sign_ == 0 ? 1 : sign_ * call.scale),
        change_(call.changes, sign_ == 0 ? 1 : sign_ * call.scale) {
    key_stride_ = row_stride(Pack::words(call.head_size));
    value_stride_ = row_stride(call.value_size);
    const int64_t block_bytes = (kBlock * key_stride_ + Pack::words(kBlock) * value_stride_) * sizeof(float);
    panel_ = most(kPanelBytes / block_bytes, 1) * kBlock;
    const int64_t keys = least(panel_, round_up(extent.keys, kTileRows));
    keys_ = arena_.take(keys * key_stride_);
    values_ = arena_.take(Pack::words(keys) * value_stride_);
    scores_ = arena_.take(kBlock * kTile);
    softmax_words_ = sums_words(call.value_size) + 2 * kTile;
    const bool has_stretches = Precision::kIsSingle && extent.keys > kStretch;
    tile_words_ = Pack::tile_words(call.head_size) + (has_stretches ? 2 : 1) * softmax_words_ + grid_.words(kTile);
    tiles_ = arena_.take((extent.keys > panel_ ? divide_up(extent.queries, kTile) : 1) * tile_words_);
    if (change_.is_any()) scale_ = 1;  // The change scales the scores itself.
    exponential_ = Exponential(scale_);
  }

  // A piece's inputs, and the keys that it sees.
  struct Inputs {
    Source<T> q, k, v;
    Range queries, keys;
  };

  Inputs inputs_of(const ForwardPiece& piece) const {
    const Segment& segment = *piece.segment;
    const int64_t head = query_head(piece), key_head = head / (call_.heads / call_.key_heads);
    Source<T> q = {call_.q, segment.first_query, head, call_.head_size, call_.tables};
    if (segment.is_folded) {
      q.token_stride = call_.q.head_stride;
      q.tables.cos_stride = q.tables.sin_stride = 0;
    }
    return {q,
            {call_.k, segment.first_key, key_head, call_.head_size, call_.tables},
            {call_.v, segment.first_key, key_head, call_.value_size},
            piece.queries,
            seen_by(piece.queries, segment.band, segment.keys)};
  }

  // Of a folded segment, the first.
  int64_t query_head(const ForwardPiece& piece) const {
    return piece.segment->is_folded ? piece.head * piece.segment->queries : piece.head;
  }

  Target<T> out_of(const ForwardPiece& piece) const {
    Target<T> out = {call_.out, piece.segment->first_query, query_head(piece), call_.heads, call_.value_size};
    if (piece.segment->is_folded) out.token_stride = call_.value_size;
    return out;
  }

  void attend(const ForwardPiece& piece, const ForwardPiece* next) {
    const Segment& segment = *piece.segment;
    const Inputs inputs = inputs_of(piece);
    Inputs later = next ? inputs_of(*next) : inputs;
    if (!next) later.queries = later.keys = {};
    each_part(inputs.keys, panel_, [&](Range panel) {
      pack_.along(keys_, key_stride_, inputs.k, panel);
      pack_.down(values_, value_stride_, inputs.v, panel);
      each_part(piece.queries, kTile, [&](Range lanes) {
        const Range seen = seen_by(lanes, segment.band, segment.keys), keys = overlap(seen, panel);
        if (size(keys) <= 0) return;
        // With one panel, each tile is done before the next starts, and takes its place in the cache.
        const QueryTile tile = tile_at(segment.keys > panel_ ? (lanes.begin - piece.queries.begin) / kTile : 0);
        const bool is_new_tile = keys.begin == seen.begin;
        if (is_new_tile) start(tile, inputs.q, lanes);
        look_past(inputs, later, panel, lanes, is_new_tile);
        if (is_new_tile && change_.has_grid()) {
          grid_.pack(tile.tables, segment, piece.head, lanes);
          grid_.fetch(ahead_, segment, piece.head, {lanes.end, least(lanes.end + kTile, piece.queries.end)});
        }
        if (keys.end == seen.end) ahead_.add(out_of(piece), lanes);
        ahead_.pace((size(keys) + divide_up(size(keys), kBlock) * call_.value_size) / kTileRows * 7 / 8);
        each_part(keys, kBlock, [&](Range rows) {
          const KeyBlock block = block_at(rows.begin - panel.begin, size(rows), segment);
          const bool is_first = rows.begin == seen.begin || starts_stretch(rows.begin);
          meet(tile, piece, lanes, rows, block, is_first);
          const bool is_last = rows.end == seen.end;
          if (!is_last && !starts_stretch(rows.end)) return;
          if (Precision::kIsSingle && round_down(rows.begin, kStretch) > seen.begin) take_back(tile, size(lanes));
          is_last ? finish(tile, piece, lanes) : set_aside(tile);
        });
      });
    });
  }

  // While `lanes` meets `panel`, fetch the next tile to start, and this tile's share of the next panel.
  void look_past(const Inputs& inputs, const Inputs& later, Range panel, Range lanes, bool is_new_tile) {
    ahead_.clear();
    const bool is_last_panel = panel.end == inputs.keys.end, is_last_tile = lanes.end == inputs.queries.end;
    const Inputs& owner = is_last_panel ? later : inputs;
    const int64_t first = is_last_panel ? later.keys.begin : panel.end;
    const Range next_panel = overlap({first, first + panel_}, owner.keys);
    // Only the last few tiles fetch, or the rows would leave the cache again before their turn.
    const int64_t queries = least(size(inputs.queries), 4 * kTile), done = lanes.end - (inputs.queries.end - queries);
    if (done > 0) {
      const Range share = {first + size(next_panel) * most(done - size(lanes), 0) / queries,
                           first + size(next_panel) * done / queries};
      ahead_.add(owner.v, share);
      ahead_.add(owner.k, share);
    }
    if (is_last_tile && is_last_panel) {
      ahead_.add(later.q, {later.queries.begin, least(later.queries.begin + kTile, later.queries.end)});
    } else if (is_new_tile) {
      ahead_.add(inputs.q, {lanes.end, least(lanes.end + kTile, inputs.queries.end)});
    }
  }

  KeyBlock block_at(int64_t first, int64_t count, const Segment& segment) const {
    const int64_t words = Pack::words(call_.head_size);
    const int64_t run = score_run<Precision>(segment, words);
    return {{keys_ + first * key_stride_, key_stride_, 1},
            {values_ + Pack::words(first) * value_stride_, 1, value_stride_},
            count,
            words,
            call_.value_size,
            run,
            run == words ? 0 : round_down(words - 1, run)};
  }

  QueryTile tile_at(int64_t index) const {
    float* queries = tiles_ + index * tile_words_;
    float* highest = queries + Pack::tile_words(call_.head_size);
    return {queries, highest + 2 * kTile, highest, highest + kTile, queries + tile_words_ - grid_.words(kTile)};
  }

  static bool starts_stretch(int64_t key) { return Precision::kIsSingle && key % kStretch == 0; }

  // The copy lies just after the tile's own softmax.
  void set_aside(QueryTile tile) const {
    memcpy(tile.highest + softmax_words_, tile.highest, softmax_words_ * sizeof(float));
    memset(tile.total, 0, kTile * sizeof(float));
  }

  void take_back(QueryTile tile, int64_t queries) const {
    for (int64_t lane = 0; lane < queries; lane += kLanes) {
      Vec decay[] = {load(tile.highest + softmax_words_ + lane) - load(tile.highest + lane)};
      exponential_.apply<SinglePrecision>(decay);
      auto add = [&](float* sum) { store(sum, fma(load(sum + softmax_words_), decay[0], load(sum))); };
      add(tile.total + lane);
      for (int64_t channel = 0; channel < call_.value_size; ++channel) add(tile.sums + channel * kTile + lane);
    }
  }

  void start(QueryTile tile, const Source<T>& q, Range lanes) const {
    pack_.columns(tile.queries, q, lanes);
    if (sign_ != 1) {
      constexpr uint32_t kSignBits = Format::kPerWord == 1 ? 0x80000000 : 0x80008000;
      for (float* at = tile.queries; at < tile.highest; at += kLanes) {
        store(at, sign_ == 0 ? Vec{} : (Vec)((Bits)load(at) ^ kSignBits));
      }
    }
    for (int lane = 0; lane < kTile; lane += kLanes) {
      store(tile.highest + lane, splat(-FLT_MAX));  // finite: a query may see nothing of its tile's first block
      store(tile.total + lane, Vec{});
    }
  }

  // Of the vector that starts `lane` into `lanes`. Returns the highest of `high` and the scores.
  Vec change(QueryTile tile, const ForwardPiece& piece, Range lanes, Range rows, int64_t lane, Vec high) const {
    auto apply = [&](auto bias) { return change_.apply(scores_ + lane, nullptr, size(rows), bias, high); };
    if (change_.has_grid()) return apply(grid_.walk(tile.tables, lane, rows.begin));
    const Segment& segment = *piece.segment;
    return change_.with_alibi(segment, piece.head, lanes.begin + lane + shift_of(segment) - rows.begin, apply);
  }

  void meet(QueryTile tile, const ForwardPiece& piece, Range lanes, Range rows, const KeyBlock& block, bool is_first) {
    const int64_t queries = size(lanes), width = divide_up(queries, kLanes);
    const Mask mask(lanes, rows, piece.segment->band);
    alignas(Vec) float highest[kTile], decay[kTile];
    memcpy(highest, tile.highest, sizeof highest);
    const Vectors columns = {tile.queries, kTile};
    const int64_t early = block.early_words, last = block.key_words - early;
    if (early)
      product<Format>({scores_, kTile, false}, block.keys, columns, {block.count, queries, early}, block.run, ahead_);
    with_width(width, [&](auto kWidth) {
      (early ? score<Format, kWidth, Precision::kIsSingle>
             : score<Format, kWidth, false>)(scores_, highest, block.keys.from(early), columns.from(early), block.count,
                                             last, ahead_);
    });
    for (int64_t lane = 0; lane < queries; lane += kLanes) {
      const Vec before = load(tile.highest + lane);
      if (change_.is_any()) store(highest + lane, change(tile, piece, lanes, rows, lane, before));
      const Vec high = mask.hides() ? hide(scores_, block.count, lane, mask, before) : load(highest + lane);
      Vec factor[] = {before - high};
      exponential_.apply<SinglePrecision>(factor);
      const Vec total = exponentiate<Format, Precision>(scores_ + lane, block.count, high, exponential_);
      store(tile.total + lane, fma(load(tile.total + lane), factor[0], total));
      store(tile.highest + lane, high);
      store(decay + lane, factor[0]);
    }
    with_width(width, [&](auto kWidth) {
      accumulate<Format, kWidth>(tile.sums, is_first ? nullptr : decay, scores_, block, ahead_);
    });
  }

  void finish(QueryTile tile, const ForwardPiece& piece, Range lanes) const {
    alignas(Vec) float factors[kTile], lse[kTile];
    for (int64_t lane = 0; lane < size(lanes); lane += kLanes) {
      const Vec total = load(tile.total + lane);
      // A bias may hide every key. Without one, only a product of -inf could, and that must show.
      store(factors + lane, change_.has_grid() ? (total == 0 ? Vec{} : 1 / total) : 1 / total);
      // The product is rounded before the sum, as the backward pass rounds each score.
      store(lse + lane, total == 0 ? splat(-kInfinity) : load(tile.highest + lane) * scale_ + log(total));
    }
    float* first = call_.lse + query_head(piece) * call_.tokens + piece.segment->first_query;
    if (piece.segment->is_folded) {
      for (int64_t lane = 0; lane < size(lanes); ++lane) first[(lanes.begin + lane) * call_.tokens] = lse[lane];
    } else {
      memcpy(first + lanes.begin, lse, size(lanes) * sizeof(float));
    }
    unpack_columns(out_of(piece), lanes, tile.sums, factors);
  }

  const Forward& call_;
  Arena arena_;
  Pack pack_;
  GridTables<T> grid_;
  Lookahead ahead_;
  int64_t key_stride_, value_stride_, panel_, softmax_words_, tile_words_;
  float *keys_, *values_, *scores_, *tiles_;
  int sign_;
  float scale_;
  ScoreChange change_;
  Exponential exponential_{1};
};

}  // namespace
}  // namespace vitops
