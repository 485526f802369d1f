// Attention's backward pass. Weights are computed again from lse, so memory is linear.
//
// Here a tile of keys lies across the lanes. Tiles are packed a panel at a time, and meet the queries a block at a
// time. Every gradient is summed by one thread, in an order that the segment alone fixes.
#pragma once

#include "packing.h"
#include "weights.h"

namespace vitops {
namespace {

template <class T, class Format, class Precision>
class BackwardPass {
 public:
  static int64_t bytes(const Backward& call, const Extent& extent) {
    return BackwardPass(call, extent, nullptr).arena_.bytes();
  }

  static void run(const Backward& call, const Extent& extent, const BackwardPiece& piece, const BackwardPiece* next,
                  char* scratch) {
    BackwardPass pass(call, extent, scratch);
    const Range keys = keys_of(piece);
    each_part(keys, pass.panel_,
              [&](Range panel) { pass.run_panel(piece, panel, panel.end == keys.end ? next : &piece); });
  }

 private:
  using Pack = Packer<T, Format>;
  static constexpr int64_t kBlock = Format::kBlock;
  // Queries are packed again for each panel, so it is large. It is read in order, and need not fit a cache.
  static constexpr int64_t kPanelBytes = 768 << 10;
  // In float32, a block that sees no more keys than this keeps all its scores, and they are refined.
  static constexpr int64_t kFewKeys = Precision::kIsSingle ? 256 : 0;

  // A block of q or of grad_out, packed for sums over channels and for sums over queries.
  struct QueryRows {
    float *along, *down;
    int64_t along_stride, down_stride, channels;
  };

  // A tile of k or of v, packed for sums over channels, and its gradient.
  struct KeyTile {
    float *columns, *grad;
  };

  BackwardPass(const Backward& call, const Extent& extent, char* scratch)
      : call_(call), arena_(scratch), pack_(arena_, most(call.head_size, call.value_size)) {
    const int64_t block = least(kBlock, round_up(extent.queries, kTileRows));
    q_ = take_rows(block, call.head_size);
    grad_out_ = take_rows(block, call.value_size);
    terms_ = arena_.take<QueryTerms>(block);
    if (Precision::kIsSingle) {
      spare_k_ = arena_.take(Pack::tile_words(call.head_size));
      spare_v_ = arena_.take(Pack::tile_words(call.value_size));
    }
    scores_stride_ = (block + kTileRows) * kTile;  // not a multiple of 4 KB, or a row's tiles share a cache set
    const int64_t score_tiles = divide_up(least(kFewKeys, extent.keys), kTile) + 1;
    scores_.weights = arena_.take(score_tiles * scores_stride_);
    scores_.grads = arena_.take(score_tiles * scores_stride_);
    scores_.grads_along = Format::kPerWord == 1 ? scores_.grads : arena_.take(scores_stride_);
    stride_ = row_stride(call.head_size);
    key_words_ = Pack::tile_words(call.head_size) + sums_words(call.head_size);
    tile_words_ = key_words_ + Pack::tile_words(call.value_size) + sums_words(call.value_size);
    const int64_t tile_bytes = (tile_words_ + Pack::words(kTile) * stride_) * sizeof(float);
    panel_ = least(most(kPanelBytes / tile_bytes, 1), divide_up(extent.panel_keys, kTile)) * kTile;
    const int64_t keys = least(panel_, round_up(extent.keys, kTile));
    tiles_ = arena_.take(keys / kTile * tile_words_);
    keys_down_ = arena_.take(Pack::words(keys) * stride_);
    grad_q_ = arena_.take((extent.keys > panel_ ? extent.query_gradients : block) * stride_);
  }

  QueryRows take_rows(int64_t count, int64_t channels) {
    QueryRows rows = {nullptr, nullptr, row_stride(Pack::words(channels)), row_stride(channels), channels};
    rows.along = arena_.take(count * rows.along_stride);
    rows.down = Format::kPerWord == 1 ? rows.along : arena_.take(Pack::words(count) * rows.down_stride);
    return rows;
  }

  // The k and v of the tile that starts `first` keys into the panel.
  KeyTile k_at(int64_t first) const {
    float* columns = tiles_ + first / kTile * tile_words_;
    return {columns, columns + Pack::tile_words(call_.head_size)};
  }
  KeyTile v_at(int64_t first) const {
    float* columns = k_at(first).columns + key_words_;
    return {columns, columns + Pack::tile_words(call_.value_size)};
  }

  struct KeySide {
    Source<T> k, v;
    Target<T> grad_k, grad_v;
  };
  struct QuerySide {
    Source<T> q, out, grad_out;
    Target<T> grad_q;
  };

  KeySide key_side(const BackwardPiece& piece) const {
    const int64_t first = piece.segment->first_key, head = piece.heads.begin / (call_.heads / call_.key_heads);
    return {{call_.k, first, head, call_.head_size},
            {call_.v, first, head, call_.value_size},
            {call_.grad_k, first, head, call_.key_heads, call_.head_size},
            {call_.grad_v, first, head, call_.key_heads, call_.value_size}};
  }

  QuerySide query_side(const BackwardPiece& piece, int64_t head) const {
    const int64_t first = piece.segment->first_query;
    return {{call_.q, first, head, call_.head_size},
            {call_.out, first, head, call_.value_size},
            {call_.grad_out, first, head, call_.value_size},
            {call_.grad_q, first, head, call_.heads, call_.head_size}};
  }

  // The whole tiles of keys that a piece's queries see, and the whole blocks of its queries that see `keys`.
  static Range keys_of(const BackwardPiece& piece) {
    return widened(seen_by(piece.queries, piece.segment->band, piece.segment->keys), kTile, piece.keys);
  }
  static Range queries_of(const BackwardPiece& piece, Range keys) {
    return widened(seen_by(keys, reversed(piece.segment->band), piece.segment->queries), kBlock, piece.queries);
  }

  void fetch_queries(const BackwardPiece& piece, int64_t head, Range queries) {
    const QuerySide side = query_side(piece, head);
    const Range block = {queries.begin, least(queries.begin + kBlock, queries.end)};
    ahead_.add(side.out, block);
    ahead_.add(side.grad_out, block);
    ahead_.add(side.q, block);
  }

  // During a panel's last block, fetch what the next panel starts with, and where this one's results go.
  void look_past_panel(const BackwardPiece& piece, Range panel, const BackwardPiece* next) {
    if (next) {
      const Range keys = keys_of(*next);
      const int64_t first = next == &piece ? panel.end : keys.begin;
      const Range next_panel = {first, least(first + panel_, keys.end)};
      const KeySide side = key_side(*next);
      fetch_queries(*next, next->heads.begin, queries_of(*next, next_panel));
      ahead_.add(side.v, next_panel);
      ahead_.add(side.k, next_panel);
    }
    if (piece.wants_keys) {
      const KeySide side = key_side(piece);
      ahead_.add(side.grad_v, panel);
      ahead_.add(side.grad_k, panel);
    }
  }

  // The next panel belongs to `next`, which may be this piece.
  void run_panel(const BackwardPiece& piece, Range panel, const BackwardPiece* next) {
    const KeySide side = key_side(piece);
    each_part(panel, kTile, [&](Range lanes) {
      start(k_at(lanes.begin - panel.begin), side.k, lanes);
      start(v_at(lanes.begin - panel.begin), side.v, lanes);
    });
    if (piece.wants_queries) pack_.down(keys_down_, stride_, side.k, panel);

    const Range queries = queries_of(piece, panel);
    for (int64_t head = piece.heads.begin; head < piece.heads.end; ++head) {
      each_part(queries, kBlock, [&](Range block) {
        ahead_.clear();
        if (block.end < queries.end) {
          fetch_queries(piece, head, {block.end, queries.end});
        } else if (head + 1 < piece.heads.end) {
          fetch_queries(piece, head + 1, queries);
        } else {
          look_past_panel(piece, panel, next);
        }
        run_block(piece, panel, head, block);
      });
    }

    if (!piece.wants_keys) return;
    each_part(panel, kTile, [&](Range lanes) {
      finish(k_at(lanes.begin - panel.begin), side.grad_k, lanes, call_.scale);
      finish(v_at(lanes.begin - panel.begin), side.grad_v, lanes, 1);
    });
  }

  void start(KeyTile tile, const Source<T>& source, Range lanes) const {
    pack_.columns(tile.columns, source, lanes);
    memset(tile.grad, 0, sums_words(source.channels) * sizeof(float));
  }

  void finish(KeyTile tile, const Target<T>& target, Range lanes, float factor) const {
    alignas(Vec) float factors[kTile];
    for (float& each : factors) each = factor;
    unpack_columns(target, lanes, tile.grad, factors);
  }

  void run_block(const BackwardPiece& piece, Range panel, int64_t head, Range block) {
    const Segment& segment = *piece.segment;
    const Range seen = seen_by(block, segment.band, segment.keys), keys = overlap(seen, panel);
    if (size(keys) <= 0) return;
    const QuerySide side = query_side(piece, head);
    const bool finishes = piece.wants_queries && keys.end == seen.end;
    if (finishes) ahead_.add(side.grad_q, block);
    ahead_.pace(divide_up(size(keys), kTile) * 4 * size(block) / kTileRows);
    const bool is_refined = size(seen) <= kFewKeys;
    const Range tiles = widened(seen, kTile, {0, segment.keys});
    pack_queries(piece, side, head, block, is_refined);
    if (is_refined) weigh_refined(piece, panel, head, block, tiles);
    float* grad_q = grad_q_;
    if (piece.wants_queries && segment.keys > panel_) {  // the sums outlive this panel
      const int64_t earlier_heads = (head - piece.heads.begin) * round_up(size(piece.queries), kBlock);
      grad_q += (earlier_heads + block.begin - piece.queries.begin) * stride_;
    }
    if (piece.wants_queries && keys.begin == seen.begin) {
      memset(grad_q, 0, round_up(size(block), kTileRows) * stride_ * sizeof(float));
    }
    const Band band = reversed(segment.band);
    each_part(widened(keys, kTile, panel), kTile, [&](Range lanes) {
      const Range rows = overlap(seen_by(lanes, band, segment.queries), block);
      if (size(rows) <= 0) return;
      const Range in_block = {rows.begin - block.begin, rows.end - block.begin};
      const Range in_panel = {lanes.begin - panel.begin, lanes.end - panel.begin};
      if (!is_refined) {
        weigh(scores_, in_block, k_at(in_panel.begin).columns, v_at(in_panel.begin).columns, size(lanes),
              Mask(lanes, rows, band), Precision::kMediumRun);
      }
      const Scores scores = is_refined ? kept_scores(lanes.begin - tiles.begin).from(in_block.begin) : scores_;
      add_gradients(piece, scores, in_block, in_panel, grad_q);
    });
    if (finishes) unpack_rows(side.grad_q, block, grad_q, stride_, call_.scale);
  }

  void pack_queries(const BackwardPiece& piece, const QuerySide& side, int64_t head, Range block,
                    bool is_refined) const {
    pack_.along(q_.along, q_.along_stride, side.q, block);
    pack_.along(grad_out_.along, grad_out_.along_stride, side.grad_out, block);
    if (Format::kPerWord > 1 && piece.wants_keys) {
      pack_.down(q_.down, q_.down_stride, side.q, block);
      pack_.down(grad_out_.down, grad_out_.down_stride, side.grad_out, block);
    }
    // grad_out . out is the weighted mean of grad_out . v.
    alignas(Vec) float means[kBlock];
    pack_.dots(means, side.grad_out, side.out, block);
    for (int64_t i = 0; i < size(block); ++i) {
      const int64_t token = piece.segment->first_query + block.begin + i;
      const float grad_lse = is_refined ? 0 : value_at(call_.grad_lse, head, token);
      terms_[i] = {value_at(call_.lse, head, token), means[i] - grad_lse};
    }
    for (int64_t i = size(block); i % kTileRows != 0; ++i) terms_[i] = {};
  }

  static float value_at(const RowValues& x, int64_t head, int64_t token) {
    return x.data ? x.data[head * x.head_stride + token * x.token_stride] : 0;
  }

  // Fills `scores` for `rows` of the block and one tile of keys.
  void weigh(Scores scores, Range rows, const float* k, const float* v, int64_t keys, const Mask& mask, int64_t run) {
    auto over_channels = [&](float* to, const QueryRows& x, const float* columns) {
      const Scalars scalars = {x.along + rows.begin * x.along_stride, x.along_stride, 1};
      const Shape shape = {size(rows), keys, Pack::words(x.channels)};
      product<Format>({to, kTile, false}, scalars, {columns, kTile}, shape, run, ahead_);
    };
    over_channels(scores.weights, q_, k);
    over_channels(scores.grads, grad_out_, v);
    const auto step = mask.hides() ? differentiate<Format, Precision, true> : differentiate<Format, Precision, false>;
    for (int64_t lane = 0; lane < keys; lane += kLanes) {
      step(scores, size(rows), lane, terms_ + rows.begin, call_.scale, mask);
    }
  }

  Scores kept_scores(int64_t first_key) const { return scores_.from(first_key / kTile * scores_stride_ / kTile); }

  // Fills `kept_scores` for all of `keys`, in this panel or not, so that a result does not depend on the panels.
  void weigh_refined(const BackwardPiece& piece, Range panel, int64_t head, Range block, Range keys) {
    each_part(keys, kTile, [&](Range lanes) {
      const bool is_packed = size(overlap(lanes, panel)) > 0;
      if (!is_packed) {
        const KeySide side = key_side(piece);
        pack_.columns(spare_k_, side.k, lanes);
        pack_.columns(spare_v_, side.v, lanes);
      }
      const float* k = is_packed ? k_at(lanes.begin - panel.begin).columns : spare_k_;
      const float* v = is_packed ? v_at(lanes.begin - panel.begin).columns : spare_v_;
      const Mask mask(lanes, block, reversed(piece.segment->band));
      weigh(kept_scores(lanes.begin - keys.begin), {0, size(block)}, k, v, size(lanes), mask, Precision::kShortRun);
    });
    for (int64_t i = 0; i < size(block); ++i) {
      const float grad_lse = value_at(call_.grad_lse, head, piece.segment->first_query + block.begin + i);
      refine(scores_.from(i), scores_stride_, size(keys), grad_lse);
    }
  }

  // `rows` counts from the start of the block, and `lanes` from the start of the panel.
  void add_gradients(const BackwardPiece& piece, Scores scores, Range rows, Range lanes, float* grad_q) {
    auto over_queries = [&](KeyTile tile, const QueryRows& x, const float* from) {
      const Scalars scalars = {x.down + Pack::words(rows.begin) * x.down_stride, 1, x.down_stride};
      const Shape shape = {x.channels, size(lanes), Pack::words(size(rows))};
      product<Format>({tile.grad, kTile, true}, scalars, {from, kTile}, shape, Precision::kMediumRun, ahead_);
    };
    if (piece.wants_keys) {
      over_queries(v_at(lanes.begin), grad_out_, scores.weights);
      over_queries(k_at(lanes.begin), q_, scores.grads);
    }
    if (piece.wants_queries) {
      const Sums sums = {grad_q + rows.begin * stride_, stride_, true};
      const Vectors keys = {keys_down_ + Pack::words(lanes.begin) * stride_, stride_};
      const Shape shape = {size(rows), call_.head_size, Pack::words(size(lanes))};
      product<Format>(sums, {scores.grads_along, kTile, 1}, keys, shape, Precision::kLongRun, ahead_);
    }
  }

  const Backward& call_;
  Arena arena_;
  Pack pack_;
  Lookahead ahead_;
  QueryRows q_, grad_out_;
  Scores scores_;
  int64_t stride_, scores_stride_, key_words_, tile_words_, panel_;
  QueryTerms* terms_;
  float *tiles_, *keys_down_, *grad_q_, *spare_k_ = nullptr, *spare_v_ = nullptr;
};

}  // namespace
}  // namespace vitops
