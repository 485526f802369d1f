// Attention's backward pass. Weights are computed again from lse, so memory is linear.
//
// Here a tile of keys lies across the lanes. Tiles are packed a panel at a time, and meet the queries a block at a
// time. Every gradient is summed by one thread, in an order that the segment alone fixes.
#pragma once

#include "band.h"
#include "packing.h"

namespace vitops {
namespace {

// A block's [query][key] arrays, each kTile words wide.
struct Scores {
  float* weights;      // in: q . k; out: the softmax, in words that run down the queries
  float* grads;        // in: grad_out . v; out: the scores' gradients, in words that run down the queries
  float* grads_along;  // out: those again, in words that run along the keys. `grads` itself for float32 words
};

// What a block's queries each contribute:
//   weight = exp(score - lse) * (1 + gain), and the score's gradient = weight * (grad_out . v - mean - offset).
struct QueryTerms {
  float lse, gain;
  float mean;  // grad_out . out, which is the weighted mean of grad_out . v
  float offset;
};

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
      Vec excess = load(block.grads + (first + i) * kTile + lane) - splat(terms[i].mean);
      if (Precision::kIsSingle) {
        weights[i] = fma(weights[i], splat(terms[i].gain), weights[i]);
        excess -= splat(terms[i].offset);
      }
      grads[i] = weights[i] * excess;
      if (kMasked) grads[i] = mask.apply(grads[i], first + i, lane, 0);
      if (Format::kPerWord > 1) {
        Format::store_along(block.grads_along + (first + i) * kTile + lane / Format::kPerWord, grads[i]);
      }
    }
    VITOPS_UNROLL for (int i = 0; i < kTileRows; i += Format::kPerWord) {
      const int64_t at = uint64_t(first + i) / Format::kPerWord * kTile + lane;
      store(block.weights + at, Format::join_down(weights + i));
      store(block.grads + at, Format::join_down(grads + i));
    }
  }
}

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
  static constexpr int64_t kBlock = Format::kBlock, kRun = Precision::kShortRun;
  // Queries are packed again for each panel, so it is large. It is read in order, and need not fit a cache.
  static constexpr int64_t kPanelBytes = 768 << 10;

  static constexpr int64_t kFewKeys = 256;

  // Lane by lane, the sums of one query's weights and of its scores' gradients.
  struct Moments {
    Vec weights, grads;
  };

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
      moments_ = arena_.take<Moments>(block);
    }
    scores_.weights = arena_.take(block * kTile);
    scores_.grads = arena_.take(block * kTile);
    scores_.grads_along = Format::kPerWord == 1 ? scores_.grads : arena_.take(block * kTile);
    stride_ = row_stride(call.head_size);
    key_words_ = Pack::tile_words(call.head_size) + sums_words(call.head_size);
    tile_words_ = key_words_ + Pack::tile_words(call.value_size) + sums_words(call.value_size);
    panel_ = most(kPanelBytes / ((tile_words_ + Pack::words(kTile) * stride_) * sizeof(float)), 1) * kTile;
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
    pack_queries(piece, side, head, block);
    if (Precision::kIsSingle && size(seen) <= kFewKeys) refine_terms(piece, block, seen);
    if (call_.grad_lse.data) {
      for (int64_t i = 0; i < size(block); ++i) {
        float& term = Precision::kIsSingle ? terms_[i].offset : terms_[i].mean;
        term -= value_at(call_.grad_lse, head, segment.first_query + block.begin + i);
      }
    }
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
      meet(piece, in_block, {lanes.begin - panel.begin, lanes.end - panel.begin}, Mask(lanes, rows, band), grad_q);
    });
    if (finishes) unpack_rows(side.grad_q, block, grad_q, stride_, call_.scale);
  }

  void pack_queries(const BackwardPiece& piece, const QuerySide& side, int64_t head, Range block) const {
    pack_.along(q_.along, q_.along_stride, side.q, block);
    pack_.along(grad_out_.along, grad_out_.along_stride, side.grad_out, block);
    if (Format::kPerWord > 1 && piece.wants_keys) {
      pack_.down(q_.down, q_.down_stride, side.q, block);
      pack_.down(grad_out_.down, grad_out_.down_stride, side.grad_out, block);
    }
    alignas(Vec) float means[kBlock];
    pack_.dots(means, side.grad_out, side.out, block);
    for (int64_t i = 0; i < size(block); ++i) {
      terms_[i] = {value_at(call_.lse, head, piece.segment->first_query + block.begin + i), 0, means[i], 0};
    }
    for (int64_t i = size(block); i % kTileRows != 0; ++i) terms_[i] = {};
  }

  static float value_at(const RowValues& x, int64_t head, int64_t token) {
    return x.data[head * x.head_stride + token * x.token_stride];
  }

  // With few keys, the rounding of lse and of out is most of a float32 gradient's error. A trial pass measures it:
  // weights should sum to one, and scores' gradients to zero.
  void refine_terms(const BackwardPiece& piece, Range block, Range keys) {
    const KeySide side = key_side(piece);
    memset(moments_, 0, size(block) * sizeof(Moments));
    each_part(keys, kTile, [&](Range lanes) {
      pack_.columns(spare_k_, side.k, lanes);
      pack_.columns(spare_v_, side.v, lanes);
      weigh({0, size(block)}, spare_k_, spare_v_, size(lanes), Mask(lanes, block, reversed(piece.segment->band)));
      for (int64_t lane = 0; lane < size(lanes); lane += kLanes) {
        const Ints is_key = lane_numbers(LaneSequence{}) < splat(float(size(lanes) - lane));
        for (int64_t i = 0; i < size(block); ++i) {
          moments_[i].weights += is_key ? load(scores_.weights + i * kTile + lane) : Vec{};
          moments_[i].grads += is_key ? load(scores_.grads + i * kTile + lane) : Vec{};
        }
      }
    });
    for (int64_t i = 0; i < size(block); ++i) {
      double weights = 0, grads = 0;
      for (int lane = 0; lane < kLanes; ++lane) {
        weights += moments_[i].weights[lane];
        grads += moments_[i].grads[lane];
      }
      terms_[i].gain = 1 / weights - 1;
      terms_[i].offset = grads / weights;
    }
  }

  // Fills `scores_` for `rows` of the block and one tile of keys.
  void weigh(Range rows, const float* k, const float* v, int64_t keys, const Mask& mask) {
    auto over_channels = [&](float* to, const QueryRows& x, const float* columns) {
      const Scalars scalars = {x.along + rows.begin * x.along_stride, x.along_stride, 1};
      product<Format>({to, kTile, false}, scalars, {columns, kTile}, {size(rows), keys, Pack::words(x.channels)}, kRun,
                      ahead_);
    };
    over_channels(scores_.weights, q_, k);
    over_channels(scores_.grads, grad_out_, v);
    const auto step = mask.hides() ? differentiate<Format, Precision, true> : differentiate<Format, Precision, false>;
    for (int64_t lane = 0; lane < keys; lane += kLanes)
      step(scores_, size(rows), lane, terms_ + rows.begin, call_.scale, mask);
  }

  // `rows` counts from the start of the block, and `lanes` from the start of the panel.
  void meet(const BackwardPiece& piece, Range rows, Range lanes, const Mask& mask, float* grad_q) {
    const KeyTile k = k_at(lanes.begin), v = v_at(lanes.begin);
    const int64_t queries = size(rows), keys = size(lanes);
    auto over_queries = [&](KeyTile tile, const QueryRows& x, const float* from) {
      const Scalars scalars = {x.down + Pack::words(rows.begin) * x.down_stride, 1, x.down_stride};
      product<Format>({tile.grad, kTile, true}, scalars, {from, kTile}, {x.channels, keys, Pack::words(queries)},
                      2 * kRun, ahead_);
    };
    weigh(rows, k.columns, v.columns, keys, mask);
    if (piece.wants_keys) {
      over_queries(v, grad_out_, scores_.weights);
      over_queries(k, q_, scores_.grads);
    }
    if (piece.wants_queries) {
      const Vectors vectors = {keys_down_ + Pack::words(lanes.begin) * stride_, stride_};
      product<Format>({grad_q + rows.begin * stride_, stride_, true}, {scores_.grads_along, kTile, 1}, vectors,
                      {queries, call_.head_size, Pack::words(keys)}, 2 * kRun, ahead_);
    }
  }

  const Backward& call_;
  Arena arena_;
  Pack pack_;
  Lookahead ahead_;
  QueryRows q_, grad_out_;
  Scores scores_;
  int64_t stride_, key_words_, tile_words_, panel_;
  QueryTerms* terms_;
  Moments* moments_ = nullptr;
  float *tiles_, *keys_down_, *grad_q_, *spare_k_ = nullptr, *spare_v_ = nullptr;
};

}  // namespace
}  // namespace vitops
