// Words of four bytes, for int8 products: unsigned in the vector operand, and signed in the broadcast one.
#pragma once

#include "packing.h"

namespace vitops {
namespace {

// Sums are int32, typed as float like every word.
template <bool kHasVnni>
struct ByteWords {
  static constexpr int kPerWord = 4;

  static VITOPS_INLINE uint32_t lanes_of(Ints condition) { return sign_bits(condition); }

  static VITOPS_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    if constexpr (kHasVnni) {
      return (Vec)dot_bytes((Bits)a, (Bits)b, (Bits)sum);
    } else {
      return (Vec)((Bits)sum + dot_bytes_by_pairs((Bits)a, (Bits)b));
    }
  }
};

template <class Format>
constexpr bool kIsInt8 = Format::kPerWord == 4;

template <class Format>
VITOPS_INLINE Vec plus(Vec a, Vec b) {
  return kIsInt8<Format> ? (Vec)((Bits)a + (Bits)b) : a + b;
}

// Without VNNI, two neighbouring products are summed in 16 bits, and saturate if their weights' sum passes 128 in size.
// About one word in thirty holds such a pair. Its second and fourth weights are set aside and multiplied by themselves,
// so the product is exact for any weights.
template <class Format>
class Excesses {
 public:
  // `tile` is the count of tokens in a tile of words or of sums.
  Excesses(Arena& arena, int64_t rows, int64_t words, int64_t tile)
      : words_(words),
        tile_(tile),
        rest_(arena.take(rows * row_stride(words))),
        first_(arena.take<Excess>(rows * words)),
        end_(first_) {}

  // Returns the weights that are left.
  Scalars take_from(Scalars weights, int64_t rows) {
    const int64_t words = words_, tile = tile_, stride = row_stride(words);
    float* const rest = rest_;
    Excess* next = first_;
    // Rows take turns, so that one excess seldom waits for the sums of the one before.
    for (int64_t word = 0; word < words; word += kLanes) {
      for (int64_t row = 0; row < rows; ++row) {
        const float* from = weights.words + row * weights.row_stride + word;
        const Bits whole = (Bits)(word + kLanes <= words ? load(from) : load(from, FirstLanes{words - word}));
        const Shorts sums = ((Shorts)whole >> 8) + ((Shorts)(whole << 8) >> 8);
        const Ints is_large = (Ints)((sums > 128) | (sums < -128)) != 0;
        const Vec excess = (Vec)(whole & (Bits)is_large & 0xff00ff00);
        store(rest + row * stride + word, (Vec)(whole ^ (Bits)excess));
        for (uint32_t lanes = Format::lanes_of(is_large); lanes; lanes &= lanes - 1) {
          const int lane = __builtin_ctz(lanes);
          *next++ = {int32_t(row * tile), int32_t((word + lane) * tile), excess[lane]};
        }
      }
    }
    end_ = next;
    return {rest, stride, 1};
  }

  template <int kWidth>
  void add_to(float* sums, const float* tokens) const {
    for (const Excess *each = first_, *end = end_; each < end; ++each) {
      const Excess excess = *each;
      VITOPS_UNROLL for (int i = 0; i < kWidth; ++i) {
        float* at = sums + excess.sums + i * kLanes;
        store(at, Format::multiply_add(load(tokens + excess.tokens + i * kLanes), splat(excess.word), load(at)));
      }
    }
  }

 private:
  struct Excess {
    int32_t sums, tokens;  // where it belongs in a tile of each
    float word;
  };

  int64_t words_, tile_;
  float* rest_;
  Excess *first_, *end_;
};

}  // namespace
}  // namespace vitops
