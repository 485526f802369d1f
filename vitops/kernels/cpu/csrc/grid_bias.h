// A grid's two tables of bias, and their gradients, with queries across the lanes.
//
// A key then picks one vector of each table, whatever the grid's width. The backward pass has its keys across the
// lanes, so it transposes squares of the bias and of the scores' gradients.
#pragma once

#include "packing.h"

namespace vitops {
namespace {

// One vector of queries in the two tables, each [row or column][kTile], at one key after another.
class GridWalk {
 public:
  GridWalk(float* rows, float* columns, int64_t width, int64_t key)
      : row_(rows + key / width * kTile),
        column_(columns + key % width * kTile),
        first_column_(columns),
        end_column_(columns + width * kTile) {}

  // The bias of the next `keys`, and then zeros.
  template <int kCount>
  VITOPS_INLINE void next(Vec (&bias)[kCount], int64_t keys = kCount) {
    if (keys >= kCount && column_ + kCount * kTile < end_column_) {
      const Vec row = load(row_);
      VITOPS_UNROLL for (int i = 0; i < kCount; ++i) bias[i] = row + load(column_ + i * kTile);
      column_ += kCount * kTile;
      return;
    }
    VITOPS_UNROLL for (int i = 0; i < kCount; ++i) {
      bias[i] = i < keys ? load(row_) + load(column_) : Vec{};
      if (i < keys && step()) row_ += kTile;
    }
  }

  // Adds the first `keys` of `square` to the tables.
  VITOPS_INLINE void add(const Vec (&square)[kLanes], int64_t keys) {
    Vec along_row = {};
    VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i >= keys) break;
      along_row += square[i];
      store(column_, load(column_) + square[i]);
      if (!step()) continue;
      store(row_, load(row_) + along_row);
      along_row = Vec{};
      row_ += kTile;
    }
    if (column_ != first_column_) store(row_, load(row_) + along_row);
  }

 private:
  // Whether the next key starts a row.
  VITOPS_INLINE bool step() {
    column_ += kTile;
    if (column_ != end_column_) return false;
    column_ = first_column_;
    return true;
  }

  float *row_, *column_, *first_column_, *end_column_;
};

// Lays both tables out as tiles of queries, one after another. With no grid, it takes no memory.
template <class T>
class GridTables {
  using Pack = Packer<T, Float32Words>;

 public:
  GridTables(const Attention& call, Arena& arena)
      : grid_(call.changes), pack_(arena, most(grid_.rows, grid_.columns)) {}

  int64_t words(int64_t queries) const { return divide_up(queries, kTile) * tile_words(); }

  void pack(float* tiles, const Segment& segment, int64_t head, Range queries) const {
    each_tile(tiles, queries, [&](float* tile, Range lanes) {
      pack_.columns(tile, rows_of(segment, head), lanes);
      pack_.columns(tile + columns_start(), columns_of(segment, head), lanes);
    });
  }

  void fetch(Lookahead& ahead, const Segment& segment, int64_t head, Range queries) const {
    ahead.add(rows_of(segment, head), queries);
    ahead.add(columns_of(segment, head), queries);
  }

  // From `key` on, for the vector that starts `query` into `tiles`.
  GridWalk walk(float* tiles, int64_t query, int64_t key) const {
    float* rows = tiles + query / kTile * tile_words() + query % kTile;
    return {rows, rows + columns_start(), grid_.columns, key};
  }

  // bias[query][key], for the first `queries` of `tiles` and one tile of `keys`. It fills whole vectors of queries.
  __attribute__((noinline)) void spread(float* bias, float* tiles, int64_t queries, Range keys) const {
    each_square(tiles, queries, keys, [&](GridWalk& grid, int64_t query, int64_t lane) VITOPS_LAMBDA {
      Vec square[kLanes];
      grid.next(square, size(keys) - lane);
      transpose(square);
      VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) store(bias + (query + i) * kTile + lane, square[i]);
    });
  }

  // The reverse: adds grads[query][key] to `tiles`.
  __attribute__((noinline)) void gather(float* tiles, const float* grads, int64_t queries, Range keys) const {
    each_square(tiles, queries, keys, [&](GridWalk& grid, int64_t query, int64_t lane) VITOPS_LAMBDA {
      Vec square[kLanes];
      VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = query + i < queries ? load(grads + (query + i) * kTile + lane) : Vec{};
      }
      transpose(square);
      grid.add(square, size(keys) - lane);
    });
  }

  void unpack(const Backward& call, float* tiles, const Segment& segment, int64_t head, Range queries) const {
    alignas(Vec) float ones[kTile];
    for (float& each : ones) each = 1;
    const Target<T> rows = {call.grad_row_bias, segment.first_query, head, call.heads, grid_.rows};
    const Target<T> columns = {call.grad_column_bias, segment.first_query, head, call.heads, grid_.columns};
    each_tile(tiles, queries, [&](float* tile, Range lanes) {
      unpack_columns(rows, lanes, tile, ones);
      unpack_columns(columns, lanes, tile + columns_start(), ones);
    });
  }

 private:
  // A walk may go a few keys past the last row. The columns lie there, and what it gives for those keys is hidden.
  int64_t columns_start() const { return Pack::tile_words(grid_.rows); }
  int64_t tile_words() const { return columns_start() + Pack::tile_words(grid_.columns); }

  Source<T> rows_of(const Segment& segment, int64_t head) const {
    return {grid_.row_bias, segment.first_query, head, grid_.rows};
  }
  Source<T> columns_of(const Segment& segment, int64_t head) const {
    return {grid_.column_bias, segment.first_query, head, grid_.columns};
  }

  template <class Body>
  void each_tile(float* tile, Range queries, Body body) const {
    for (int64_t first = queries.begin; first < queries.end; first += kTile, tile += tile_words()) {
      body(tile, Range{first, least(first + kTile, queries.end)});
    }
  }

  template <class Body>
  VITOPS_INLINE void each_square(float* tiles, int64_t queries, Range keys, Body body) const {
    for (int64_t query = 0; query < queries; query += kLanes) {
      GridWalk grid = walk(tiles, query, keys.begin);
      for (int64_t lane = 0; lane < size(keys); lane += kLanes) body(grid, query, lane);
    }
  }

  const Changes& grid_;
  Pack pack_;
};

}  // namespace
}  // namespace vitops
