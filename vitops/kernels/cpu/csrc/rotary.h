// Rotary embeddings: of one row, which attention's packing shares, and of a tensor.
#pragma once

#include "vector.h"

namespace vitops {
namespace {

// The first `count` elements of a row, side by side: the row itself, or a copy in `spare`.
template <class T>
VITOPS_INLINE const T* adjacent(const T* row, int64_t stride, int64_t count, T* spare) {
  if (stride == 1) return row;
  for (int64_t i = 0; i < count; ++i) spare[i] = row[i * stride];
  return spare;
}

// The two vectors that hold `lanes` pairs of neighbours.
VITOPS_INLINE AllLanes half_of(AllLanes, int) { return {}; }
VITOPS_INLINE FirstLanes half_of(FirstLanes pairs, int half) {
  return {most(0, least(2 * pairs.count - half * kLanes, kLanes))};
}

// `direction` is 1, or -1 to turn back.
template <class T>
VITOPS_INLINE void rotate_row(T* out, const T* x, int64_t channels, Tables tables, int64_t token, float direction) {
  const float *cos = tables.cos + token * tables.cos_stride, *sin = tables.sin + token * tables.sin_stride;
  const int64_t pairs = tables.pairs;
  auto turn = [&](Vec& first, Vec& second, int64_t pair, auto lanes) VITOPS_LAMBDA {
    Vec c = load(cos + pair, lanes), s = load(sin + pair, lanes) * direction;
    Vec turned = fma(first, c, -(second * s));
    second = fma(second, c, first * s);
    first = turned;
  };
  if (tables.interleaved) {
    each_vector(pairs, [&](int64_t pair, auto lanes) VITOPS_LAMBDA {
      Vec low = load(x + 2 * pair, half_of(lanes, 0)), high = load(x + 2 * pair + kLanes, half_of(lanes, 1));
      Vec first = shuffle<Unzip<1, 0>>(low, high), second = shuffle<Unzip<1, 1>>(low, high);
      turn(first, second, pair, lanes);
      store(out + 2 * pair, shuffle<Zip<kLanes, 0>>(first, second), half_of(lanes, 0));
      store(out + 2 * pair + kLanes, shuffle<Zip<kLanes, 1>>(first, second), half_of(lanes, 1));
    });
  } else {
    each_vector(pairs, [&](int64_t pair, auto lanes) VITOPS_LAMBDA {
      Vec first = load(x + pair, lanes), second = load(x + pairs + pair, lanes);
      turn(first, second, pair, lanes);
      store(out + pair, first, lanes);
      store(out + pairs + pair, second, lanes);
    });
  }
  if (channels > 2 * pairs) memcpy(out + 2 * pairs, x + 2 * pairs, (channels - 2 * pairs) * sizeof(T));
}

// `tokens` counts through the whole batch.
template <class T>
void rotary(const Rotary& given, Range tokens, char* scratch) {
  const Rotary call = given;  // a copy that no store can alias stays in registers
  T* out = static_cast<T*>(call.out) + tokens.begin * call.heads * call.head_size;
  each_part(tokens, call.tokens, [&](Range part) VITOPS_LAMBDA {
    const int64_t item = part.begin / call.tokens, first = part.begin % call.tokens;
    const T* x = static_cast<const T*>(call.x.data) + item * call.x_batch_stride;
    Tables tables = call.tables;
    tables.cos += item * call.cos_batch_stride;
    tables.sin += item * call.sin_batch_stride;
    for (int64_t token = first; token < first + size(part); ++token) {
      for (int64_t head = 0; head < call.heads; ++head, out += call.head_size) {
        const T* row = x + token * call.x.token_stride + head * call.x.head_stride;
        row = adjacent(row, call.x.channel_stride, call.head_size, reinterpret_cast<T*>(scratch));
        rotate_row(out, row, call.head_size, tables, token, call.inverse ? -1 : 1);
      }
    }
  });
}

}  // namespace
}  // namespace vitops
