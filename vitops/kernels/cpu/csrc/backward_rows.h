// Which of the caller's rows a piece of the backward pass reads and writes, and fetching them ahead of time.
#pragma once

#include "band.h"
#include "packing.h"

namespace vitops {
namespace {

inline int64_t key_head_of(const Backward& call, const BackwardPiece& piece) {
  return piece.heads.begin / (call.heads / call.key_heads);
}

template <class T>
struct KeySide {
  Source<T> k, v;
  Target<T> grad_k, grad_v;

  KeySide(const Backward& call, const BackwardPiece& piece)
      : k(call.k, piece.segment->first_key, key_head_of(call, piece), call.head_size),
        v(call.v, piece.segment->first_key, key_head_of(call, piece), call.value_size),
        grad_k(call.grad_k, piece.segment->first_key, key_head_of(call, piece), call.key_heads, call.head_size),
        grad_v(call.grad_v, piece.segment->first_key, key_head_of(call, piece), call.key_heads, call.value_size) {}
};

template <class T>
struct QuerySide {
  Source<T> q, out, grad_out;
  Target<T> grad_q;

  QuerySide(const Backward& call, const BackwardPiece& piece, int64_t head)
      : q(call.q, piece.segment->first_query, head, call.head_size),
        out(call.out, piece.segment->first_query, head, call.value_size),
        grad_out(call.grad_out, piece.segment->first_query, head, call.value_size),
        grad_q(call.grad_q, piece.segment->first_query, head, call.heads, call.head_size) {}
};

inline float value_at(const RowValues& x, int64_t head, int64_t token) {
  return x.data ? x.data[head * x.head_stride + token * x.token_stride] : 0;
}

// The whole tiles of keys that a piece's queries see.
inline Range keys_of(const BackwardPiece& piece) {
  return widened(seen_by(piece.queries, piece.segment->band, piece.segment->keys), kTile, piece.keys);
}

// The whole blocks of its queries that see `keys`.
inline Range queries_of(const BackwardPiece& piece, Range keys, int64_t block) {
  return widened(seen_by(keys, reversed(piece.segment->band), piece.segment->queries), block, piece.queries);
}

// While a block of queries meets a panel of keys, fetches the rows that come after it. No result depends on this.
template <class T, int64_t kBlock>
class BackwardLookahead : public Lookahead {
 public:
  BackwardLookahead(const Backward& call, int64_t panel_keys) : call_(call), panel_keys_(panel_keys) {}

  // The next panel belongs to `next`, which may be `piece` itself, or null.
  void look_past(const BackwardPiece& piece, Range panel, int64_t head, Range block, const BackwardPiece* next) {
    clear();
    const Range queries = queries_of(piece, panel, kBlock);
    if (block.end < queries.end) {
      add_first_block(piece, head, {block.end, queries.end});
    } else if (head + 1 < piece.heads.end) {
      add_first_block(piece, head + 1, queries);
    } else {
      if (next) add_panel(*next, next == &piece ? panel.end : keys_of(*next).begin);
      if (piece.wants_keys) add_key_gradients(piece, panel);
    }
    const Range seen = seen_by(block, piece.segment->band, piece.segment->keys), keys = overlap(seen, panel);
    if (piece.wants_queries && keys.end == seen.end) add(QuerySide<T>(call_, piece, head).grad_q, block);
    pace(divide_up(size(keys), kTile) * 4 * size(block) / kTileRows);
  }

 private:
  void add_first_block(const BackwardPiece& piece, int64_t head, Range queries) {
    const QuerySide<T> side(call_, piece, head);
    const Range block = {queries.begin, least(queries.begin + kBlock, queries.end)};
    add(side.out, block);
    add(side.grad_out, block);
    add(side.q, block);
  }

  void add_panel(const BackwardPiece& piece, int64_t first) {
    const Range panel = {first, least(first + panel_keys_, keys_of(piece).end)};
    const KeySide<T> side(call_, piece);
    add_first_block(piece, piece.heads.begin, queries_of(piece, panel, kBlock));
    add(side.v, panel);
    add(side.k, panel);
  }

  void add_key_gradients(const BackwardPiece& piece, Range panel) {
    const KeySide<T> side(call_, piece);
    add(side.grad_v, panel);
    add(side.grad_k, panel);
  }

  const Backward& call_;
  int64_t panel_keys_;
};

}  // namespace
}  // namespace vitops
