// Between the caller's tensors and the product's operands. Strides, dtypes and rotary end here.
#pragma once

#include "product.h"
#include "rotary.h"

namespace vitops {
namespace {

// Hands out scratch memory. Run over no memory, it measures how much is needed.
class Arena {
 public:
  explicit Arena(char* memory) : memory_(memory) {}

  template <class T = float>
  T* take(int64_t count) {
    T* taken = memory_ ? reinterpret_cast<T*>(memory_ + bytes_) : nullptr;
    bytes_ += round_up(count * sizeof(T), kCacheLine);
    return taken;
  }
  int64_t bytes() const { return bytes_; }

 private:
  char* memory_;
  int64_t bytes_ = 0;
};

constexpr int64_t kLineWords = kCacheLine / sizeof(float);

// An odd number of cache lines, so that a walk down the rows uses every set of the cache.
constexpr int64_t row_stride(int64_t words) {
  return (divide_up(words, kLineWords) | 1) * kLineWords;
}

// One head of one segment of a tensor.
template <class T>
struct Source {
  const T* data;
  int64_t token_stride, channel_stride, channels;
  Tables tables;

  Source(const Tensor& x, int64_t first_token, int64_t head, int64_t channels, const Tables& rotation = {})
      : data(static_cast<const T*>(x.data) + first_token * x.token_stride + head * x.head_stride),
        token_stride(x.token_stride),
        channel_stride(x.channel_stride),
        channels(channels),
        tables(rotation) {
    tables.cos += first_token * tables.cos_stride;
    tables.sin += first_token * tables.sin_stride;
  }

  bool is_dense() const { return channel_stride == 1; }
};

// One head of one segment of a contiguous output.
template <class T>
struct Target {
  T* data;
  int64_t token_stride, channels;

  Target(void* x, int64_t first_token, int64_t head, int64_t heads, int64_t channels)
      : data(static_cast<T*>(x) + (first_token * heads + head) * channels),
        token_stride(heads * channels),
        channels(channels) {}

  bool is_dense() const { return true; }
};

template <class T>
struct Rows {
  const T* data;
  int64_t stride;
};

// Gives up to kLanes rows with their channels side by side, rotated and rounded to T: in place if they already are.
template <class T>
class Reader {
 public:
  Reader(Arena& arena, int64_t widest) : spare_(arena.take<T>(widest)), staged_(arena.take<T>(kLanes * widest)) {}

  VITOPS_INLINE Rows<T> read(const Source<T>& source, int64_t first, int64_t count) const {
    if (!source.is_dense() || source.tables.pairs) return stage(source, first, count);
    return {source.data + first * source.token_stride, source.token_stride};
  }

 private:
  __attribute__((noinline)) Rows<T> stage(Source<T> source, int64_t first, int64_t count) const {
    T* staged = staged_;
    for (int64_t token = first; token < first + count; ++token, staged += source.channels) {
      const T* row = source.data + token * source.token_stride;
      if (source.tables.pairs) {
        row = adjacent(row, source.channel_stride, source.channels, spare_);
        rotate_row(staged, row, source.channels, source.tables, token, 1);
      } else {
        adjacent(row, source.channel_stride, source.channels, staged);
      }
    }
    return {staged_, source.channels};
  }

  T *spare_, *staged_;
};

template <class T, class Format>
class Packer {
 public:
  static constexpr int64_t words(int64_t count) { return divide_up(count, Format::kPerWord); }
  // The words of one tile that `columns` fills.
  static constexpr int64_t tile_words(int64_t channels) { return round_up(words(channels), kLanes) * kTile; }

  Packer(Arena& arena, int64_t widest)
      : reader_(arena, widest),
        second_reader_(arena, widest),
        staged_words_(arena.take(kLanes * round_up(words(widest), kLanes))) {}

  // to[token][word of channels]: for a sum over channels.
  __attribute__((noinline)) void along(float* to, int64_t stride, const Source<T>& source, Range tokens) const {
    const int64_t channels = source.channels;
    for (int64_t first = tokens.begin; first < tokens.end; first += kLanes) {
      const int64_t count = least(kLanes, tokens.end - first);
      const Rows<T> rows = reader_.read(source, first, count);
      for (int64_t i = 0; i < count; ++i, to += stride) Format::copy_along(to, rows.data + i * rows.stride, channels);
    }
  }

  // to[word of tokens][channel]: for a sum over tokens.
  __attribute__((noinline)) void down(float* to, int64_t stride, const Source<T>& source, Range tokens) const {
    const int64_t channels = source.channels;
    for (int64_t first = tokens.begin; first < tokens.end; first += kLanes) {
      const int64_t count = least(kLanes, tokens.end - first);
      const Rows<T> rows = reader_.read(source, first, count);
      for (int64_t i = 0; i < count; i += Format::kPerWord, to += stride) {
        Format::copy_down(to, rows.data + i * rows.stride, rows.stride, count - i, channels);
      }
    }
  }

  // tile[word of channels][token], for up to kTile tokens. The last vector's spare lanes are zero.
  __attribute__((noinline)) void columns(float* tile, const Source<T>& source, Range tokens) const {
    const int64_t stride = round_up(words(source.channels), kLanes);
    float* const staged = staged_words_;
    for (int64_t first = tokens.begin; first < tokens.end; first += kLanes, tile += kLanes) {
      const int64_t count = least(kLanes, tokens.end - first);
      along(staged, stride, source, {first, first + count});
      if (count < kLanes) memset(staged + count * stride, 0, (kLanes - count) * stride * sizeof(float));
      for (int64_t word = 0; word < stride; word += kLanes) {
        Vec square[kLanes];
        VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(staged + i * stride + word);
        transpose(square);
        VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) store(tile + (word + i) * kTile, square[i]);
      }
    }
  }

  // to[token] = a . b, in whole vectors of tokens.
  __attribute__((noinline)) void dots(float* to, const Source<T>& a, const Source<T>& b, Range tokens) const {
    for (int64_t first = tokens.begin; first < tokens.end; first += kLanes, to += kLanes) {
      const int64_t count = least(kLanes, tokens.end - first);
      const Rows<T> left = reader_.read(a, first, count), right = second_reader_.read(b, first, count);
      Vec sums[kLanes] = {};
      for (int64_t i = 0; i < count; ++i) {
        sums[i] = dot_by_lane(left.data + i * left.stride, right.data + i * right.stride, a.channels);
      }
      transpose(sums);
      for (int i = 1; i < kLanes; ++i) sums[0] += sums[i];
      store(to, sums[0]);
    }
  }

 private:
  static VITOPS_INLINE Vec dot_by_lane(const T* a, const T* b, int64_t channels) {
    Vec sum = {};
    int64_t done = 0;
    each_vector(channels, [&](int64_t at, auto lanes) VITOPS_LAMBDA {
      const Vec next = fma(load(a + at, lanes), load(b + at, lanes), sum);
      sum = at == done ? next : lane_numbers() >= int32_t(done - at) ? next : sum;
      done += kLanes;
    });
    return sum;
  }

  Reader<T> reader_, second_reader_;
  float* staged_words_;
};

// The words of a tile of float32 sums, [channel][token].
constexpr int64_t sums_words(int64_t channels) { return round_up(channels, kLanes) * kTile; }

// Writes such a tile, times a factor for each token.
template <class T>
__attribute__((noinline)) void unpack_columns(Target<T> target, Range tokens, const float* sums, const float* factors) {
  for (int64_t lane = 0; lane < size(tokens); lane += kLanes) {
    const int64_t count = size(tokens) - lane;
    T* rows = target.data + (tokens.begin + lane) * target.token_stride;
    const Vec factor = load(factors + lane);
    each_vector(target.channels, [&](int64_t channel, auto lanes) VITOPS_LAMBDA {
      Vec square[kLanes];
      VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(sums + (channel + i) * kTile + lane) * factor;
      transpose(square);
      VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < count) store(rows + i * target.token_stride + channel, square[i], lanes);
      }
    });
  }
}

// Writes float32 sums, [token][channel], times a factor.
template <class T>
__attribute__((noinline)) void unpack_rows(Target<T> target, Range tokens, const float* sums, int64_t stride,
                                           float factor) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token, sums += stride) {
    each_vector(target.channels, [&](int64_t channel, auto lanes) VITOPS_LAMBDA {
      store(target.data + token * target.token_stride + channel, load(sums + channel) * factor, lanes);
    });
  }
}

}  // namespace
}  // namespace vitops
