// Attention's backward pass. Weights are computed again from lse, so memory is linear.
//
// Here a tile of keys lies across the lanes. Tiles are packed a panel at a time, and meet the queries a block at a
// time. Every gradient is summed by one thread, in an order that the segment alone fixes.
#pragma once

#include "band.h"
#include "packing.h"

namespace vitops {
namespace {

// to[row][lane] = a b, or with kAdd, += a b.
template <class Format, int kWidth, bool kAdd>
__attribute__((noinline)) void product(float* to, int64_t stride, Scalars a, Vectors b, int64_t rows, int64_t steps) {
  multiply<Format, kWidth>(a, b, rows, steps, [&](int64_t first, auto& sums) VITOPS_LAMBDA {
    VITOPS_UNROLL for (int row = 0; row < kTileRows; ++row) {
      VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
        float* at = to + (first + row) * stride + i * kLanes;
        store(at, kAdd ? load(at) + sums[row][i] : sums[row][i]);
      }
    }
  });
}

// The same for any number of lanes, cut as evenly as possible: a narrow register tile waits on its own sums.
template <class Format, bool kAdd>
void product(float* to, int64_t stride, Scalars a, Vectors b, int64_t rows, int64_t lanes, int64_t steps) {
  int64_t vectors = divide_up(lanes, kLanes);
  for (int64_t parts = divide_up(vectors, kTileVectors); parts > 0; --parts) {
    const int64_t width = parts == 1 ? vectors : divide_up(vectors, parts);
    with_width(width, [&](auto kWidth) { product<Format, kWidth, kAdd>(to, stride, a, b, rows, steps); });
    to += width * kLanes;
    b.words += width * kLanes;
    vectors -= width;
  }
}

// A block's [query][key] arrays, each kTile words wide.
struct Scores {
  float* weights;      // in: q . k; out: the softmax, in words that run down the queries
  float* grads;        // in: grad_out . v; out: the scores' gradients, in words that run down the queries
  float* grads_along;  // out: those again, in words that run along the keys. `grads` itself for float32 words
};

// For one vector of lanes. `lse` and `row_terms` are by query.
template <class Format, class Fit, bool kMasked>
__attribute__((noinline)) void differentiate(Scores block, int64_t queries, int64_t lane, const float* lse,
                                             const float* row_terms, float scale, Mask mask) {
  for (int64_t first = 0; first < queries; first += kTileRows) {
    Vec weights[kTileRows], grads[kTileRows];
    VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) {
      Vec exponent = (load(block.weights + (first + i) * kTile + lane) * scale - splat(lse[first + i])) * float(kLog2E);
      weights[i] = min(Vec{}, kMasked ? mask.apply(exponent, first + i, lane, -kInfinity) : exponent);
    }
    exp2<Fit>(weights);
    VITOPS_UNROLL for (int i = 0; i < kTileRows; ++i) {
      grads[i] = weights[i] * (load(block.grads + (first + i) * kTile + lane) - splat(row_terms[first + i]));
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

template <class T, class Format, class Fit>
class BackwardPass {
 public:
  static int64_t bytes(const Backward& call, const Extent& extent) {
    return BackwardPass(call, extent, nullptr).arena_.bytes();
  }

  static void run(const Backward& call, const Extent& extent, const BackwardPiece& piece, char* scratch) {
    BackwardPass pass(call, extent, scratch);
    const Range seen = seen_by(piece.queries, piece.segment->band, piece.segment->keys);
    each_part(widened(seen, kTile, piece.keys), pass.panel_, [&](Range panel) { pass.run_panel(piece, panel); });
  }

 private:
  using Pack = Packer<T, Format>;
  static constexpr int64_t kBlock = Format::kBlock;
  // Queries are packed again for each panel, so it is large. It is read in order, and need not fit a cache.
  static constexpr int64_t kPanelBytes = 768 << 10;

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
    lse_ = arena_.take(kBlock);
    row_terms_ = arena_.take(kBlock);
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

  void run_panel(const BackwardPiece& piece, Range panel) const {
    const Segment& segment = *piece.segment;
    const int64_t key_head = piece.heads.begin / (call_.heads / call_.key_heads);
    const Source<T> k(call_.k, segment.first_key, key_head, call_.head_size);
    const Source<T> v(call_.v, segment.first_key, key_head, call_.value_size);
    each_part(panel, kTile, [&](Range lanes) {
      start(k_at(lanes.begin - panel.begin), k, lanes);
      start(v_at(lanes.begin - panel.begin), v, lanes);
    });
    if (piece.wants_queries) pack_.down(keys_down_, stride_, k, panel);

    const Range queries = widened(seen_by(panel, reversed(segment.band), segment.queries), kBlock, piece.queries);
    for (int64_t head = piece.heads.begin; head < piece.heads.end; ++head) {
      each_part(queries, kBlock, [&](Range block) { run_block(piece, panel, head, block); });
    }

    if (!piece.wants_keys) return;
    const Target<T> grad_k(call_.grad_k, segment.first_key, key_head, call_.key_heads, call_.head_size);
    const Target<T> grad_v(call_.grad_v, segment.first_key, key_head, call_.key_heads, call_.value_size);
    each_part(panel, kTile, [&](Range lanes) {
      finish(k_at(lanes.begin - panel.begin), grad_k, lanes, call_.scale);
      finish(v_at(lanes.begin - panel.begin), grad_v, lanes, 1);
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

  void run_block(const BackwardPiece& piece, Range panel, int64_t head, Range block) const {
    const Segment& segment = *piece.segment;
    const Range seen = seen_by(block, segment.band, segment.keys), keys = overlap(seen, panel);
    if (size(keys) <= 0) return;
    pack_queries(piece, head, block);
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
    if (piece.wants_queries && keys.end == seen.end) {
      const Target<T> target(call_.grad_q, segment.first_query, head, call_.heads, call_.head_size);
      unpack_rows(target, block, grad_q, stride_, call_.scale);
    }
  }

  void pack_queries(const BackwardPiece& piece, int64_t head, Range block) const {
    const int64_t first = piece.segment->first_query;
    const Source<T> q(call_.q, first, head, call_.head_size), grad_out(call_.grad_out, first, head, call_.value_size);
    pack_.along(q_.along, q_.along_stride, q, block);
    pack_.along(grad_out_.along, grad_out_.along_stride, grad_out, block);
    if (Format::kPerWord > 1 && piece.wants_keys) {
      pack_.down(q_.down, q_.down_stride, q, block);
      pack_.down(grad_out_.down, grad_out_.down_stride, grad_out, block);
    }
    // A score's gradient is its weight times (grad_out . v - grad_out . out + grad_lse).
    pack_.dots(row_terms_, grad_out, Source<T>(call_.out, first, head, call_.value_size), block);
    for (int64_t i = 0; i < size(block); ++i) {
      auto of = [&](const RowValues& x) {
        return x.data[head * x.head_stride + (first + block.begin + i) * x.token_stride];
      };
      lse_[i] = of(call_.lse);
      if (call_.grad_lse.data) row_terms_[i] -= of(call_.grad_lse);
    }
  }

  // `rows` counts from the start of the block, and `lanes` from the start of the panel.
  void meet(const BackwardPiece& piece, Range rows, Range lanes, const Mask& mask, float* grad_q) const {
    const KeyTile k = k_at(lanes.begin), v = v_at(lanes.begin);
    const int64_t queries = size(rows), keys = size(lanes);
    auto over_channels = [&](float* to, const QueryRows& x, KeyTile tile) {
      const Scalars scalars = {x.along + rows.begin * x.along_stride, x.along_stride, 1};
      product<Format, false>(to, kTile, scalars, {tile.columns, kTile}, queries, keys, Pack::words(x.channels));
    };
    auto over_queries = [&](KeyTile tile, const QueryRows& x, const float* from) {
      const Scalars scalars = {x.down + Pack::words(rows.begin) * x.down_stride, 1, x.down_stride};
      product<Format, true>(tile.grad, kTile, scalars, {from, kTile}, x.channels, keys, Pack::words(queries));
    };
    over_channels(scores_.weights, q_, k);
    over_channels(scores_.grads, grad_out_, v);
    const auto step = mask.hides() ? differentiate<Format, Fit, true> : differentiate<Format, Fit, false>;
    for (int64_t lane = 0; lane < keys; lane += kLanes) {
      step(scores_, queries, lane, lse_ + rows.begin, row_terms_ + rows.begin, call_.scale, mask);
    }
    if (piece.wants_keys) {
      over_queries(v, grad_out_, scores_.weights);
      over_queries(k, q_, scores_.grads);
    }
    if (piece.wants_queries) {
      const Vectors vectors = {keys_down_ + Pack::words(lanes.begin) * stride_, stride_};
      product<Format, true>(grad_q + rows.begin * stride_, stride_, {scores_.grads_along, kTile, 1}, vectors, queries,
                            call_.head_size, Pack::words(keys));
    }
  }

  const Backward& call_;
  Arena arena_;
  Pack pack_;
  QueryRows q_, grad_out_;
  Scores scores_;
  int64_t stride_, key_words_, tile_words_, panel_;
  float *lse_, *row_terms_, *tiles_, *keys_down_, *grad_q_;
};

}  // namespace
}  // namespace vitops
