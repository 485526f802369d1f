// Dot products of a few rows with many, which are read once, where they lie. Memory sets the pace.
//
// Lanes run along the dimension that is summed, so neither side is transposed. A Dot says how a vector of each side is
// loaded and multiplied.
#pragma once

#include <type_traits>

#include "bytes.h"

namespace vitops {
namespace {

template <class T>
struct FloatDot {
  using Item = T;
  using Format = Float32Words;
  static constexpr int kStep = kLanes;  // items in a vector

  static VITOPS_INLINE Vec of_many(const T* from) { return load(from); }
  static VITOPS_INLINE Vec of_few(const T* from, T) { return load(from); }
  static VITOPS_INLINE Vec multiply_add(Vec few, Vec many, Vec sum) { return fma(few, many, sum); }
};

// The items are multiplied as they are, several to a lane.
template <class T, class Words>
struct WordDot {
  using Item = T;
  using Format = Words;
  static constexpr int kStep = kLanes * Words::kPerWord;

  static VITOPS_INLINE Vec of_many(const T* from) { return load(reinterpret_cast<const float*>(from)); }
  static VITOPS_INLINE Vec of_few(const T* from, T) { return of_many(from); }
  static VITOPS_INLINE Vec multiply_add(Vec few, Vec many, Vec sum) { return Words::multiply_add(few, many, sum); }
};

// int8 without VNNI, in 16 bits, where nothing saturates and a row's zero point is taken off at once.
struct ShortDot {
  using Item = uint8_t;
  using Format = ByteWords<false>;
  static constexpr int kStep = 2 * kLanes;

  static VITOPS_INLINE Vec of_many(const uint8_t* from) { return (Vec)load_signed_bytes(from); }
  static VITOPS_INLINE Vec of_few(const uint8_t* from, uint8_t zero) {
    return (Vec)((load_signed_bytes(from) & 0xff) - int16_t(zero));
  }
  static VITOPS_INLINE Vec multiply_add(Vec few, Vec many, Vec sum) {
    return (Vec)((Bits)sum + dot_shorts((Shorts)few, (Shorts)many));
  }
};

template <class T, class Format>
using DotFor = std::conditional_t<Format::kPerWord == 1, FloatDot<T>, WordDot<T, Format>>;

// Within each four lanes, the even or odd ones of a and then those of b.
template <int kOdd>
struct UnzipFours {
  static constexpr int source(int lane) { return lane % 4 / 2 * kLanes + lane / 4 * 4 + lane % 2 * 2 + kOdd; }
};

template <class Dot>
class FewRows {
 public:
  using Item = typename Dot::Item;

  FewRows(Arena& arena, int64_t rows, int64_t items)
      : rows_(rows),
        items_(items),
        vectors_(divide_up(items, Dot::kStep)),
        packed_(arena.take<Vec>(rows * vectors_)),
        parts_(arena.take<Vec>(rows * kQuads)) {}

  // `zero` is the item that stands for 0.
  void set(int64_t row, const Item* from, Item zero = {}) const {
    const int64_t last = vectors_ - 1, left = items_ - last * Dot::kStep;
    Vec* to = packed_ + row * vectors_;
    for (int64_t at = 0; at < last; ++at) to[at] = Dot::of_few(from + at * Dot::kStep, zero);
    // The other side's last vector overlaps the one before it, so here the items that they share are zero.
    Item tail[Dot::kStep];
    for (Item& each : tail) each = zero;
    memcpy(tail + (last ? Dot::kStep - left : 0), from + last * Dot::kStep, left * sizeof(Item));
    to[last] = Dot::of_few(tail, zero);
  }

  // sums[row][i] is the product of `row` and row i of the many. Each row of sums is written up to a whole vector.
  //
  // The many are walked as four streams, far apart. On Zen 5 that read 43 GB/s, where four neighbouring rows at a time
  // read 36.
  void meet(const Item* many, int64_t stride, int64_t count, float* sums, int64_t sums_stride) const {
    const int64_t tiles = divide_up(rows_, kMostRows), step = divide_up(rows_, tiles);
    const int64_t quarter = round_up(count, kLanes) / 4;
    for (int64_t first = 0; first < quarter; first += kQuads) {
      for (int64_t quad = 0; quad < kQuads; ++quad) {
        const Item* four[4];
        VITOPS_UNROLL for (int i = 0; i < 4; ++i) four[i] = many + least(i * quarter + first + quad, count - 1) * stride;
        // With several tiles, the next four rows arrive at an even pace while all of them are multiplied.
        Ahead ahead = {(tiles > 1 ? stride : 0) + kLead, divide_up(Dot::kStep, tiles)};
        for (int64_t row = 0; row < rows_; row += step) {
          with_width<kMostRows>(least(step, rows_ - row), [&](auto kRows) { multiply<kRows>(four, row, quad, ahead); });
        }
      }
      for (int64_t row = 0; row < rows_; ++row) {
        const Vec by_stream = shuffle<ByStream>(total(row), Vec{});
        VITOPS_UNROLL for (int i = 0; i < 4; ++i) {
          memcpy(sums + row * sums_stride + i * quarter + first, (const float*)&by_stream + i * kQuads, kQuads * sizeof(float));
        }
      }
    }
  }

 private:
  // A register tile is four of the many rows by some of the few, and needs a register for each of the latter too.
  static constexpr int kQuads = kLanes / 4, kMostRows = kLanes == 16 ? 6 : 3;
  static constexpr int64_t kLead = 1024 / sizeof(Item);

  struct Ahead {
    int64_t items, pace;
  };

  struct ByStream {
    static constexpr int source(int lane) { return lane % kQuads * 4 + lane / kQuads; }
  };

  // Lane 4 * quad + i belongs to that quad's row of stream i.
  VITOPS_INLINE Vec total(int64_t row) const {
    Vec parts[kQuads];
    VITOPS_UNROLL for (int i = 0; i < kQuads; ++i) parts[i] = parts_[row * kQuads + i];
    VITOPS_UNROLL for (int count = kQuads / 2; count > 0; count /= 2) {
      VITOPS_UNROLL for (int i = 0; i < count; ++i) parts[i] = fold<Unzip<4, 0>, Unzip<4, 1>>(parts[2 * i], parts[2 * i + 1]);
    }
    return parts[0];
  }

  template <class Evens, class Odds>
  static VITOPS_INLINE Vec fold(Vec a, Vec b) {
    return plus<typename Dot::Format>(shuffle<Evens>(a, b), shuffle<Odds>(a, b));
  }

  __attribute__((noinline)) static Vec padded(const Item* from, int64_t count) {
    Item whole[Dot::kStep] = {};
    memcpy(whole, from, count * sizeof(Item));
    return Dot::of_many(whole);
  }

  template <int kRows>
  VITOPS_INLINE void multiply(const Item* const (&four)[4], int64_t first, int64_t quad, Ahead& ahead) const {
    const int64_t vectors = vectors_, items = items_;
    const Vec* few = packed_ + first * vectors;
    Vec sums[kRows][4];
    VITOPS_UNROLL for (int row = 0; row < kRows; ++row) {
      VITOPS_UNROLL for (int i = 0; i < 4; ++i) sums[row][i] = Vec{};
    }
    auto step = [&](auto many_of) VITOPS_LAMBDA {
      ahead.items += ahead.pace;
      VITOPS_UNROLL for (int i = 0; i < 4; ++i) {
        prefetch<kFirstLevel>(four[i], ahead.items);
        const Vec many = many_of(four[i]);
        VITOPS_UNROLL for (int row = 0; row < kRows; ++row) {
          sums[row][i] = Dot::multiply_add(few[row * vectors], many, sums[row][i]);
        }
      }
      ++few;
    };
    if (items < Dot::kStep) {
      const Vec whole[4] = {padded(four[0], items), padded(four[1], items), padded(four[2], items), padded(four[3], items)};
      step([&](const Item* const& row) VITOPS_LAMBDA { return whole[&row - four]; });
    } else {
      for (int64_t next = 0; next < items; next += Dot::kStep) {
        const int64_t at = least(next, items - Dot::kStep);
        step([&](const Item* row) VITOPS_LAMBDA { return Dot::of_many(row + at); });
      }
    }
    using Evens = UnzipFours<0>;
    using Odds = UnzipFours<1>;
    VITOPS_UNROLL for (int row = 0; row < kRows; ++row) {
      const Vec* each = sums[row];
      parts_[(first + row) * kQuads + quad] =
          fold<Evens, Odds>(fold<Evens, Odds>(each[0], each[1]), fold<Evens, Odds>(each[2], each[3]));
    }
  }

  int64_t rows_, items_, vectors_;
  Vec *packed_, *parts_;
};

}  // namespace
}  // namespace vitops
