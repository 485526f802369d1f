// A linear layer, in floats or in int8.
//
// Tokens lie across the lanes, and weights are broadcast a word at a time from where the module keeps them. So weights
// are never packed, and no copy of them is kept. A backward pass has transposed operands, which are turned as they
// pass through the cache.
#pragma once

#include <type_traits>

#include "activation.h"
#include "bytes.h"

namespace vitops {
namespace {

// sums[row][token], over the words of `run`, at which `weights` start. After a first run they are added to.
template <class Format, int kTokens, int kCount, int kWidth>
__attribute__((noinline)) void multiply_rows(float* to, Scalars weights, const float* tile, Range rows, Range run,
                                             Lookahead& ahead) {
  const int64_t stride = weights.row_stride;
  for (int64_t first = rows.begin; first < rows.end; first += kCount) {
    ahead.step();
    Vec sums[kCount][kWidth];
    VITOPS_UNROLL for (int row = 0; row < kCount; ++row) {
      VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) sums[row][i] = Vec{};
    }
    const float *scalars = weights.words + first * stride, *vectors = tile + run.begin * kTokens;
    const float* const end = scalars + size(run);
    auto step = [&]() VITOPS_LAMBDA {
      Vec columns[kWidth];
      VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) columns[i] = load(vectors + i * kLanes);
      VITOPS_UNROLL for (int row = 0; row < kCount; ++row) {
        const Vec scalar = splat(scalars[row * stride]);
        VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
          sums[row][i] = Format::multiply_add(columns[i], scalar, sums[row][i]);
        }
      }
      vectors += kTokens;
      ++scalars;
    };
    while (end - scalars >= kLineWords) {
      // The next rows come from far away, and are too short for a hardware prefetcher.
      VITOPS_UNROLL for (int row = kCount; row < 2 * kCount; ++row) { prefetch(scalars, row * stride); }
#pragma GCC unroll 4
      for (int word = 0; word < kLineWords; ++word) step();
    }
    while (scalars < end) step();
    VITOPS_UNROLL for (int row = 0; row < kCount; ++row) {
      VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
        float* at = to + (first + row) * kTokens + i * kLanes;
        store(at, run.begin ? plus<Format>(load(at), sums[row][i]) : sums[row][i]);
      }
    }
  }
}

// `T` is the type of the bias and of the result.
template <class T, class Format, int kRows, int kVectors>
class LinearPass {
 public:
  static constexpr int64_t kTokens = kVectors * kLanes, kBlock = 96;

  // Packed tokens share a 1 MB second-level cache with a block of weights. More of them pay for weights that must
  // first be turned, or have their excesses set aside.
  static int64_t most_tokens(const Linear& call) {
    constexpr int64_t kPackedWords = 100 << 10;
    if (kSaturates || call.weight.is_transposed) return 512;
    return most(round_down(kPackedWords * Format::kPerWord / call.inputs, kTokens), kTokens);
  }

  static int64_t bytes(const Linear& call, int64_t tokens) { return LinearPass(call, tokens, nullptr).arena_.bytes(); }

  static void run(const Linear& call, Range tokens, Range outputs, char* scratch) {
    LinearPass pass(call, size(tokens), scratch);
    kMayTranspose && call.x.is_transposed ? pass.pack_transposed(tokens) : pass.pack(tokens);
    each_part(outputs, kBlock, [&](Range block) { pass.meet(tokens, block); });
  }

 private:
  static constexpr int64_t kRun = 384;
  static constexpr bool kSaturates = std::is_same_v<Format, ByteWords<false>>;
  static constexpr bool kMayTranspose = Format::kPerWord == 1;
  static_assert(kBlock % kRows == 0 && kBlock % kLanes == 0);

  LinearPass(const Linear& call, int64_t tokens, char* scratch)
      : call_(call),
        arena_(scratch),
        words_(call.inputs / Format::kPerWord),
        excesses_(arena_, kSaturates ? kBlock : 0, words_, kTokens) {
    const int64_t tiles = divide_up(tokens, kTokens);
    tile_words_ = round_up(words_, kLanes) * kTokens;
    tiles_ = arena_.take(tiles * tile_words_);
    sums_ = arena_.take((words_ > kRun ? tiles : 1) * kBlock * kTokens);
    turned_ = arena_.take(call.weight.is_transposed ? kBlock * row_stride(kRun) : 0);
  }

  // tiles[tile][word][token]. The last vector's spare lanes repeat the last token.
  void pack(Range tokens) const {
    const int64_t words = words_, stride = call_.x.stride / Format::kPerWord;
    for (int64_t lane = 0; lane < size(tokens); lane += kLanes) {
      const float* rows = static_cast<const float*>(call_.x.data) + (tokens.begin + lane) * stride;
      const int64_t last = size(tokens) - lane - 1;
      float* tile = tiles_ + lane / kTokens * tile_words_ + lane % kTokens;
      each_vector(words, [&](int64_t word, auto lanes) VITOPS_LAMBDA {
        Vec square[kLanes];
        VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) {
          const float* from = rows + least(i, last) * stride + word;
          square[i] = load(from, lanes);
          prefetch(from, kLanes * stride);
        }
        transpose(square);
        VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) store(tile + (word + i) * kTokens, square[i]);
      });
    }
  }

  // to[row] = one input of each of `rows`, from a transposed matrix.
  static VITOPS_INLINE void gather(float* to, const Matrix& matrix, Range rows, int64_t input) {
    constexpr int64_t kAhead = 8;  // each input has a page of its own, where no hardware prefetcher follows
    const float* from = static_cast<const float*>(matrix.data) + input * matrix.stride + rows.begin;
    each_vector(size(rows), [&](int64_t at, auto lanes) VITOPS_LAMBDA {
      prefetch(from, kAhead * matrix.stride + at);
      store(to + at, load(from + at, lanes));
    });
  }

  // As `pack`, but the spare lanes hold any number.
  __attribute__((noinline)) void pack_transposed(Range tokens) const {
    for (int64_t word = 0; word < words_; ++word) {
      float* tile = tiles_ + word * kTokens;
      for (int64_t first = tokens.begin; first < tokens.end; first += kTokens, tile += tile_words_) {
        gather(tile, call_.x, {first, least(first + kTokens, tokens.end)}, word);
      }
    }
  }

  // The words of `run` of transposed weights, with each output's side by side.
  __attribute__((noinline)) Scalars turn(Range outputs, Range run) const {
    constexpr int64_t kStride = row_stride(kRun);
    alignas(kCacheLine) float staged[kLanes][kBlock] = {};
    for (int64_t word = run.begin; word < run.end; word += kLanes) {
      for (int64_t i = 0; i < least(kLanes, run.end - word); ++i) gather(staged[i], call_.weight, outputs, word + i);
      for (int64_t row = 0; row < size(outputs); row += kLanes) {
        Vec square[kLanes];
        VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(staged[i] + row);
        transpose(square);
        float* to = turned_ + row * kStride + word - run.begin;
        VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * kStride, square[i]);
      }
    }
    return {turned_, kStride, 1};
  }

  void meet(Range tokens, Range outputs) {
    const bool is_transposed = kMayTranspose && call_.weight.is_transposed;
    const int64_t stride = is_transposed ? 0 : call_.weight.stride / Format::kPerWord;
    const Scalars given = {static_cast<const float*>(call_.weight.data) + outputs.begin * stride, stride, 1};
    Scalars in_rows = given;
    if constexpr (kSaturates) in_rows = excesses_.take_from(given, size(outputs));
    Target<T> out = {static_cast<T*>(call_.out) + outputs.begin, 0, 0, 1, call_.outputs};
    out.channels = size(outputs);
    Target<T> residual = out;
    residual.data = call_.residual ? static_cast<T*>(const_cast<void*>(call_.residual)) + outputs.begin : nullptr;
    // Runs of even length keep a tile's words in the cache, and bound the rounding error of a long sum.
    each_part({0, words_}, round_up(divide_up(words_, divide_up(words_, kRun)), kLineWords), [&](Range run) {
      const Scalars weights = is_transposed ? turn(outputs, run) : in_rows.from(run.begin);
      for (int64_t index = 0; index * kTokens < size(tokens); ++index) {
        const int64_t first = tokens.begin + index * kTokens;
        const Range lanes = {first, least(first + kTokens, tokens.end)};
        const float* tile = tiles_ + index * tile_words_;
        float* sums = sums_ + (words_ > kRun ? index : 0) * kBlock * kTokens;
        ahead_.clear();
        if (run.end == words_) ahead_.add(out, lanes);
        if (run.end == words_ && residual.data) ahead_.add(residual, lanes);
        ahead_.pace(size(outputs) / kRows);
        with_width<kVectors>(divide_up(size(lanes), kLanes), [&](auto kWidth) {
          const int64_t whole = round_down(size(outputs), kRows);
          multiply_rows<Format, kTokens, kRows, kWidth>(sums, weights, tile, {0, whole}, run, ahead_);
          multiply_rows<Format, kTokens, 1, kWidth>(sums, weights, tile, {whole, size(outputs)}, run, ahead_);
          if (kSaturates && run.end == words_) excesses_.template add_to<kWidth>(sums, tile);
        });
        if (run.end != words_) continue;
        if (index == 0) read_terms(given, outputs);
        to_results(sums, lanes, size(outputs));
        write(out, residual.data, lanes, sums);
      }
    });
  }

  // What `to_results` needs for each output. The weights are in the cache by now.
  void read_terms(Scalars weights, Range outputs) {
    each_vector(size(outputs), [&](int64_t at, auto lanes) VITOPS_LAMBDA {
      store(bias_ + at, call_.bias ? load(static_cast<const T*>(call_.bias) + outputs.begin + at, lanes) : Vec{});
      if (kIsInt8<Format>) store(scales_ + at, load(call_.weight_scales + outputs.begin + at, lanes));
    });
    if (!kIsInt8<Format>) return;
    const Vec ones = (Vec)(Bits{} + 0x01010101);
    const int64_t words = words_, whole = round_down(words, kLanes), last = size(outputs) - 1;
    for (int64_t first = 0; first <= last; first += kLanes) {
      Vec totals[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const float* row = weights.words + least(first + i, last) * weights.row_stride;
        Vec total =
            whole < words ? Format::multiply_add(ones, load(row + whole, FirstLanes{words - whole}), Vec{}) : Vec{};
        for (int64_t at = 0; at < whole; at += kLanes) total = Format::multiply_add(ones, load(row + at), total);
        totals[i] = total;
      }
      transpose(totals);
      for (int i = 1; i < kLanes; ++i) totals[0] = plus<Format>(totals[0], totals[i]);
      store(totals_ + first, totals[0]);
    }
  }

  // In place, from sums to the layer's results.
  __attribute__((noinline)) void to_results(float* sums, Range tokens, int64_t outputs) const {
    const int64_t activation = call_.activation;
    for (int64_t first = tokens.begin; first < tokens.end; first += kLanes, sums += kLanes) {
      Vec scales = {};
      Bits zero_points = {};
      for (int i = 0; kIsInt8<Format> && i < least(kLanes, tokens.end - first); ++i) {
        scales[i] = call_.scales[first + i];
        zero_points[i] = call_.zero_points[first + i];
      }
      for (int64_t output = 0; output < outputs; output += 4) {
        Vec x[4];
        VITOPS_UNROLL for (int i = 0; i < 4; ++i) {
          x[i] = load(sums + (output + i) * kTokens);
          if constexpr (kIsInt8<Format>) {
            const Bits exact = (Bits)x[i] - zero_points * (Bits)splat(totals_[output + i]);
            x[i] = __builtin_convertvector((Ints)exact, Vec) * scales * scales_[output + i];
          }
          x[i] += bias_[output + i];
        }
        activate(x, activation);
        VITOPS_UNROLL for (int i = 0; i < 4; ++i) store(sums + (output + i) * kTokens, x[i]);
      }
    }
  }

  __attribute__((noinline)) static void write(Target<T> out, const T* residual, Range tokens, const float* results) {
    for (int64_t first = tokens.begin; first < tokens.end; first += kLanes, results += kLanes) {
      const int64_t count = tokens.end - first;
      each_vector(out.channels, [&](int64_t output, auto lanes) VITOPS_LAMBDA {
        Vec square[kLanes];
        VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(results + (output + i) * kTokens);
        transpose(square);
        VITOPS_UNROLL for (int i = 0; i < kLanes; ++i) {
          const int64_t at = (first + i) * out.token_stride + output;
          if (i < count) store(out.data + at, residual ? square[i] + load(residual + at, lanes) : square[i], lanes);
        }
      });
    }
  }

  const Linear& call_;
  Arena arena_;
  Lookahead ahead_;
  int64_t words_, tile_words_;
  Excesses<Format> excesses_;
  float *tiles_, *sums_, *turned_;
  float bias_[kBlock] = {}, scales_[kBlock] = {};
  float totals_[kBlock] = {};  // int32: the sum of each row of weights
};

template <class T, class Format, int kRows, int kVectors>
constexpr LinearKernel linear_kernel() {
  using Pass = LinearPass<T, Format, kRows, kVectors>;
  return {Pass::kTokens, Pass::kBlock, Pass::most_tokens, Pass::bytes, Pass::run};
}

}  // namespace
}  // namespace vitops
