// Where the backward pass keeps its operands and sums, in one thread's scratch memory.
#pragma once

#include "grid_bias.h"
#include "weights.h"

namespace vitops {
namespace {

// A block of q or of grad_out, packed for sums over channels and for sums over queries.
struct QueryRows {
  float *along, *down;
  int64_t along_stride, down_stride, channels;

  Scalars over_channels(int64_t first) const { return {along + first * along_stride, along_stride, 1}; }
  Scalars over_queries(int64_t first_word) const { return {down + first_word * down_stride, 1, down_stride}; }
};

// A tile of k or of v, packed for sums over channels, and its gradient. Sums that were set aside follow that.
struct KeyTile {
  float *columns, *grad;
};

// The gradients of a block of queries, so far.
struct QuerySums {
  float *q, *tables;
};

template <class T, class Format, class Precision>
class BackwardMemory {
  using Pack = Packer<T, Format>;
  // Queries are packed again for each panel, so it is large. It is read in order, and need not fit a cache.
  static constexpr int64_t kPanelBytes = 768 << 10;

  Arena arena_;
  const Backward& call_;
  int64_t k_words_, tile_words_;
  float *tiles_, *grad_q_, *grad_tables_;

 public:
  // In float32, a block that sees no more keys than this keeps all its scores, and they are refined.
  static constexpr int64_t kFewKeys = Precision::kIsSingle ? 256 : 0;

  Pack pack;
  GridTables<T> grid;
  float *tables, *bias;  // These are the block's: packed, and spread over one tile of keys.
  int64_t panel_keys;
  QueryRows q, grad_out;
  QueryTerms* terms;
  Scores scores;                                 // against one tile of keys, or against each of a few
  int64_t scores_stride;                         // from one of those to the next
  float* keys_down;                              // the panel's k again, for sums over keys
  int64_t row_words;                             // of that, and of grad_q
  float *spare_k = nullptr, *spare_v = nullptr;  // a tile from outside the panel

  // With no `scratch`, it only counts `bytes`.
  BackwardMemory(const Backward& call, const Extent& extent, char* scratch)
      : arena_(scratch), call_(call), pack(arena_, most(call.head_size, call.value_size)), grid(call, arena_) {
    const int64_t block = least(Format::kBlock, round_up(extent.queries, kTileRows));
    q = take_rows(block, call.head_size);
    grad_out = take_rows(block, call.value_size);
    terms = arena_.take<QueryTerms>(block);
    take_scores(block, extent);
    take_panel(extent);
    grad_q_ = arena_.take((extent.keys > panel_keys ? extent.query_gradients : block) * row_words);
    tables = arena_.take(grid.words(block));
    bias = arena_.take(call.changes.rows ? round_up(block, kLanes) * kTile : 0);
    const int64_t blocks = extent.keys > panel_keys ? divide_up(extent.query_gradients, Format::kBlock) : 1;
    grad_tables_ = arena_.take(blocks * grid.words(Format::kBlock));
  }

  int64_t bytes() const { return arena_.bytes(); }

  // Of the tile that starts `first` keys into the panel.
  KeyTile k_at(int64_t first) const {
    float* columns = tiles_ + first / kTile * tile_words_;
    return {columns, columns + Pack::tile_words(call_.head_size)};
  }
  KeyTile v_at(int64_t first) const {
    float* columns = k_at(first).columns + k_words_;
    return {columns, columns + Pack::tile_words(call_.value_size)};
  }

  Scores kept_scores(int64_t first_key) const { return scores.from(first_key / kTile * scores_stride / kTile); }

  // Where a block's sums must outlive a panel, it has its own.
  QuerySums sums_of(const BackwardPiece& piece, int64_t head, Range block) const {
    if (!piece.wants_queries || piece.segment->keys <= panel_keys) return {grad_q_, grad_tables_};
    const int64_t earlier_heads = (head - piece.heads.begin) * round_up(size(piece.queries), Format::kBlock);
    const int64_t earlier = earlier_heads + block.begin - piece.queries.begin;
    return {grad_q_ + earlier * row_words, grad_tables_ + earlier / Format::kBlock * grid.words(Format::kBlock)};
  }

 private:
  QueryRows take_rows(int64_t count, int64_t channels) {
    QueryRows rows = {nullptr, nullptr, row_stride(Pack::words(channels)), row_stride(channels), channels};
    rows.along = arena_.take(count * rows.along_stride);
    rows.down = Format::kPerWord == 1 ? rows.along : arena_.take(Pack::words(count) * rows.down_stride);
    return rows;
  }

  void take_scores(int64_t block, const Extent& extent) {
    if (Precision::kIsSingle) {
      spare_k = arena_.take(Pack::tile_words(call_.head_size));
      spare_v = arena_.take(Pack::tile_words(call_.value_size));
    }
    scores_stride = (block + kTileRows) * kTile;  // not a multiple of 4 KB, or a row's tiles share a cache set
    const int64_t tiles = divide_up(least(kFewKeys, extent.keys), kTile) + 1;
    scores.weights = arena_.take(tiles * scores_stride);
    scores.grads = arena_.take(tiles * scores_stride);
    scores.grads_along = Format::kPerWord == 1 ? scores.grads : arena_.take(scores_stride);
    scores.derivatives = call_.changes.softcap > 0 ? arena_.take(tiles * scores_stride) : scores.grads;
  }

  void take_panel(const Extent& extent) {
    row_words = row_stride(call_.head_size);
    const int64_t copies = Precision::kIsSingle && extent.queries > kStretch ? 2 : 1;
    k_words_ = Pack::tile_words(call_.head_size) + copies * sums_words(call_.head_size);
    tile_words_ = k_words_ + Pack::tile_words(call_.value_size) + copies * sums_words(call_.value_size);
    const int64_t tile_bytes = (tile_words_ + Pack::words(kTile) * row_words) * sizeof(float);
    panel_keys = least(most(kPanelBytes / tile_bytes, 1), divide_up(extent.panel_keys, kTile)) * kTile;
    const int64_t keys = least(panel_keys, round_up(extent.keys, kTile));
    tiles_ = arena_.take(keys / kTile * tile_words_);
    keys_down = arena_.take(Pack::words(keys) * row_words);
  }
};

}  // namespace
}  // namespace vitops
