// Attention's backward pass. For each query and key:
//
//   weight = exp(change(scale * q . k) - lse)                          `weigh`
//   grad   = weight * (grad_out . v - (grad_out . out - grad_lse))
//
//   grad_v = the sum over queries of weight * grad_out                 `add_gradients`
//   grad_k = the sum over queries of grad * q, times scale
//   grad_q = the sum over keys of grad * k, times scale
//
// Weights are computed again from lse, so memory is linear. A tile of keys lies across the lanes. Tiles are packed a
// panel at a time, and meet the queries a block at a time. Every gradient is summed by one thread, in an order that the
// segment alone fixes.
#pragma once

#include "backward_memory.h"
#include "backward_rows.h"
#include "changes.h"

namespace vitops {
namespace {

template <class T, class Format, class Precision>
class BackwardPass {
  using Memory = BackwardMemory<T, Format, Precision>;
  using Pack = Packer<T, Format>;
  static constexpr int64_t kBlock = Format::kBlock;
  // A gradient of so few tokens is a difference of a few sums grad_out . v. Where they nearly cancel, their float32
  // rounding is most of its error, and no other row averages that out.
  static constexpr int64_t kTinySegment = 4;

 public:
  static int64_t bytes(const Backward& call, const Extent& extent) { return Memory(call, extent, nullptr).bytes(); }

  static void run(const Backward& call, const Extent& extent, const BackwardPiece& piece, const BackwardPiece* next,
                  char* scratch) {
    BackwardPass pass(call, extent, piece, scratch);
    const Range keys = keys_of(piece);
    each_part(keys, pass.memory_.panel_keys,
              [&](Range panel) { pass.run_panel(panel, panel.end == keys.end ? next : &piece); });
  }

 private:
  BackwardPass(const Backward& call, const Extent& extent, const BackwardPiece& piece, char* scratch)
      : call_(call),
        piece_(piece),
        segment_(*piece.segment),
        keys_(call, piece),
        change_(call.changes, call.scale),
        memory_(call, extent, scratch),
        ahead_(call, memory_.panel_keys) {}

  // The next panel belongs to `next`, which may be this piece.
  void run_panel(Range panel, const BackwardPiece* next) {
    each_part(panel, kTile, [&](Range lanes) {
      start(memory_.k_at(lanes.begin - panel.begin), keys_.k, lanes);
      start(memory_.v_at(lanes.begin - panel.begin), keys_.v, lanes);
    });
    if (piece_.wants_queries) memory_.pack.down(memory_.keys_down, memory_.row_words, keys_.k, panel);

    for (int64_t head = piece_.heads.begin; head < piece_.heads.end; ++head) {
      const Range queries = queries_of(piece_, panel, kBlock);
      each_part(queries, kBlock, [&](Range block) {
        ahead_.look_past(piece_, panel, head, block, next);
        run_block(panel, head, block);
        if (has_stretches() && (block.end % kStretch == 0 || block.end == queries.end)) set_aside(panel);
      });
    }

    if (!piece_.wants_keys) return;
    each_part(panel, kTile, [&](Range lanes) {
      finish(memory_.k_at(lanes.begin - panel.begin), keys_.grad_k, lanes, call_.scale);
      finish(memory_.v_at(lanes.begin - panel.begin), keys_.grad_v, lanes, 1);
    });
  }

  void run_block(Range panel, int64_t head, Range block) {
    const Range seen = seen_by(block, segment_.band, segment_.keys), keys = overlap(seen, panel);
    if (size(keys) <= 0) return;
    const QuerySide<T> side(call_, piece_, head);
    const bool is_refined = size(seen) <= Memory::kFewKeys;
    const Range tiles = widened(seen, kTile, {0, segment_.keys});
    pack_queries(side, head, block, is_refined);
    if (is_refined) weigh_refined(panel, head, block, tiles);
    const QuerySums sums = memory_.sums_of(piece_, head, block);
    if (piece_.wants_queries && keys.begin == seen.begin) {
      memset(sums.q, 0, round_up(size(block), kTileRows) * memory_.row_words * sizeof(float));
      memset(sums.tables, 0, memory_.grid.words(size(block)) * sizeof(float));
    }
    const Band band = reversed(segment_.band);
    each_part(widened(keys, kTile, panel), kTile, [&](Range lanes) {
      const Range rows = overlap(seen_by(lanes, band, segment_.queries), block);
      if (size(rows) <= 0) return;
      const Range in_block = {rows.begin - block.begin, rows.end - block.begin};
      const Range in_panel = {lanes.begin - panel.begin, lanes.end - panel.begin};
      Scores scores = memory_.scores;
      if (is_refined) {
        scores = memory_.kept_scores(lanes.begin - tiles.begin).from(in_block.begin);
      } else {
        weigh(scores, {head, block, rows, lanes}, memory_.k_at(in_panel.begin).columns,
              memory_.v_at(in_panel.begin).columns, Precision::kMediumRun);
      }
      if (change_.has_grid() && piece_.wants_queries) memory_.grid.gather(sums.tables, scores.grads, size(rows), lanes);
      for (int64_t lane = 0; lane < size(lanes) && change_.is_any(); lane += kLanes) {
        undo_change<Format>(scores, size(rows), lane, change_.is_capped());
      }
      add_gradients(scores, in_block, in_panel, sums.q);
    });
    if (piece_.wants_queries && keys.end == seen.end) {
      unpack_rows(side.grad_q, block, sums.q, memory_.row_words, call_.scale);
      if (change_.has_grid()) memory_.grid.unpack(call_, sums.tables, segment_, head, block);
    }
  }

  // Some `rows` of a block of queries, and one tile of keys. Each counts from the start of the segment.
  struct Meeting {
    int64_t head;
    Range block, rows, keys;
  };

  // Fills `scores`. `run` is that of grad_out . v.
  void weigh(Scores scores, const Meeting& meeting, const float* k, const float* v, int64_t run) {
    const int64_t first = meeting.rows.begin - meeting.block.begin, rows = size(meeting.rows),
                  keys = size(meeting.keys);
    auto over_channels = [&](float* to, const QueryRows& x, const float* columns, int64_t steps_in_run) {
      const Shape shape = {rows, keys, Pack::words(x.channels)};
      product<Format>({to, kTile, false}, x.over_channels(first), {columns, kTile}, shape, steps_in_run, ahead_);
    };
    over_channels(scores.weights, memory_.q, k, score_run<Precision>(segment_, Pack::words(call_.head_size)));
    if (change_.is_any()) change(scores, meeting);
    over_channels(scores.grads, memory_.grad_out, v, run);
    if (Precision::kIsSingle && most(segment_.queries, segment_.keys) <= kTinySegment) {
      sum_in_double(scores.grads, memory_.grad_out.over_channels(first), v, {rows, keys, call_.value_size});
    }
    const Mask mask(meeting.keys, meeting.rows, reversed(segment_.band));
    const auto step = change_.is_any() ? step_for<Float32Words>(mask) : step_for<Format>(mask);
    for (int64_t lane = 0; lane < keys; lane += kLanes) {
      step(scores, rows, lane, memory_.terms + first, change_.is_any() ? 1 : call_.scale, mask);
    }
  }

  static void sum_in_double(float* to, Scalars a, const float* columns, Shape shape) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      for (int64_t lane = 0; lane < shape.lanes; ++lane) {
        double sum = 0;
        for (int64_t step = 0; step < shape.steps; ++step) {
          sum += double(a.words[row * a.row_stride + step]) * columns[step * kTile + lane];
        }
        to[row * kTile + lane] = float(sum);
      }
    }
  }

  template <class Words>
  static auto step_for(const Mask& mask) {
    return mask.hides() ? differentiate<Words, Precision, true> : differentiate<Words, Precision, false>;
  }

  void change(Scores scores, const Meeting& meeting) const {
    const int64_t rows = size(meeting.rows), distance = meeting.keys.begin - meeting.rows.begin - shift_of(segment_);
    if (change_.has_grid()) memory_.grid.spread(memory_.bias, memory_.tables, rows, meeting.keys);
    for (int64_t lane = 0; lane < size(meeting.keys); lane += kLanes) {
      auto apply = [&](auto bias) {
        return change_.apply(scores.weights + lane, scores.derivatives + lane, rows, bias, Vec{});
      };
      change_.has_grid() ? apply(StoredBias{memory_.bias + lane})
                         : change_.with_alibi(segment_, meeting.head, distance + lane, apply);
    }
  }

  // `rows` counts from the start of the block, and `lanes` from the start of the panel.
  void add_gradients(Scores scores, Range rows, Range lanes, float* grad_q) {
    auto over_queries = [&](KeyTile tile, const QueryRows& x, const float* from) {
      const Shape shape = {x.channels, size(lanes), Pack::words(size(rows))};
      product<Format>({tile.grad, kTile, true}, x.over_queries(Pack::words(rows.begin)), {from, kTile}, shape,
                      Precision::kMediumRun, ahead_);
    };
    if (piece_.wants_keys) {
      over_queries(memory_.v_at(lanes.begin), memory_.grad_out, scores.weights);
      over_queries(memory_.k_at(lanes.begin), memory_.q, scores.grads);
    }
    if (piece_.wants_queries) {
      const int64_t stride = memory_.row_words;
      const Vectors keys = {memory_.keys_down + Pack::words(lanes.begin) * stride, stride};
      const Shape shape = {size(rows), call_.head_size, Pack::words(size(lanes))};
      product<Format>({grad_q + rows.begin * stride, stride, true}, {scores.grads_along, kTile, 1}, keys, shape,
                      Precision::kLongRun, ahead_);
    }
  }

  // Fills `kept_scores` for all of `keys`, in this panel or not, so that a result does not depend on the panels.
  void weigh_refined(Range panel, int64_t head, Range block, Range keys) {
    each_part(keys, kTile, [&](Range lanes) {
      const bool is_packed = size(overlap(lanes, panel)) > 0;
      if (!is_packed) {
        memory_.pack.columns(memory_.spare_k, keys_.k, lanes);
        memory_.pack.columns(memory_.spare_v, keys_.v, lanes);
      }
      const float* k = is_packed ? memory_.k_at(lanes.begin - panel.begin).columns : memory_.spare_k;
      const float* v = is_packed ? memory_.v_at(lanes.begin - panel.begin).columns : memory_.spare_v;
      weigh(memory_.kept_scores(lanes.begin - keys.begin), {head, block, block, lanes}, k, v, Precision::kShortRun);
    });
    for (int64_t i = 0; i < size(block); ++i) {
      const float grad_lse = value_at(call_.grad_lse, head, segment_.first_query + block.begin + i);
      refine(memory_.scores.from(i), memory_.scores_stride, size(keys), grad_lse);
    }
  }

  void pack_queries(const QuerySide<T>& side, int64_t head, Range block, bool is_refined) const {
    auto pack = [&](const QueryRows& to, const Source<T>& from) {
      memory_.pack.along(to.along, to.along_stride, from, block);
      if (Format::kPerWord > 1 && piece_.wants_keys) memory_.pack.down(to.down, to.down_stride, from, block);
    };
    pack(memory_.q, side.q);
    pack(memory_.grad_out, side.grad_out);
    if (change_.has_grid()) memory_.grid.pack(memory_.tables, segment_, head, block);
    // grad_out . out is the weighted mean of grad_out . v.
    alignas(Vec) float means[kBlock];
    memory_.pack.dots(means, side.grad_out, side.out, block);
    for (int64_t i = 0; i < size(block); ++i) {
      const int64_t token = segment_.first_query + block.begin + i;
      const float grad_lse = is_refined ? 0 : value_at(call_.grad_lse, head, token);
      const float lse = value_at(call_.lse, head, token);
      // Where a bias hides every key, the weights must come out as zero and not as NaN.
      memory_.terms[i] = {lse == -kInfinity && change_.has_grid() ? kInfinity : lse, means[i] - grad_lse};
    }
    for (int64_t i = size(block); i % kTileRows != 0; ++i) memory_.terms[i] = {};
  }

  void start(KeyTile tile, const Source<T>& source, Range lanes) const {
    memory_.pack.columns(tile.columns, source, lanes);
    memset(tile.grad, 0, (has_stretches() ? 2 : 1) * sums_words(source.channels) * sizeof(float));
  }

  bool has_stretches() const { return Precision::kIsSingle && piece_.wants_keys && segment_.queries > kStretch; }

  void set_aside(Range panel) const {
    auto move = [](float* sums, int64_t words) {
      for (float* at = sums; at < sums + words; at += kLanes) {
        store(at + words, load(at + words) + load(at));
        store(at, Vec{});
      }
    };
    for (int64_t first = 0; first < size(panel); first += kTile) {
      move(memory_.k_at(first).grad, sums_words(call_.head_size));
      move(memory_.v_at(first).grad, sums_words(call_.value_size));
    }
  }

  void finish(KeyTile tile, const Target<T>& target, Range lanes, float factor) const {
    alignas(Vec) float factors[kTile];
    for (float& each : factors) each = factor;
    unpack_columns(target, lanes, tile.grad + (has_stretches() ? sums_words(target.channels) : 0), factors);
  }

  const Backward& call_;
  const BackwardPiece& piece_;
  const Segment& segment_;
  const KeySide<T> keys_;
  const ScoreChange change_;
  Memory memory_;
  BackwardLookahead<T, kBlock> ahead_;
};

}  // namespace
}  // namespace vitops
