// The vector layer. An instruction set's file defines kLanes, kTileVectors and kBuildsVnni, includes this, and then
// defines the primitives declared here. Everything else is the compiler's vector arithmetic.
#pragma once

#include <string.h>

#include <utility>

#include "kernels.h"

#define VITOPS_INLINE inline __attribute__((always_inline))
#define VITOPS_LAMBDA __attribute__((always_inline))
// An array of vectors stays in registers only if every loop over it is unrolled.
#define VITOPS_UNROLL _Pragma("GCC unroll 16")

namespace vitops {
namespace {

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// A whole power of two, from kLowest to 0. Adding kShift rounds it, and leaves float32's exponent in the low bits.
struct Power {
  static constexpr float kLowest = -127, kShift = 0x1.8p23f - kLowest;
  Vec shifted;

  VITOPS_INLINE Vec whole() const { return shifted - kShift; }
  VITOPS_INLINE Vec as_factor() const { return (Vec)((Bits)shifted << 23); }
};

// The primitives.
VITOPS_INLINE Vec splat(float x);
VITOPS_INLINE Vec fma(Vec a, Vec b, Vec c);
VITOPS_INLINE Vec max(Vec a, Vec b);                       // NaN if b is
VITOPS_INLINE Vec min(Vec a, Vec b);                       // NaN if b is
VITOPS_INLINE Vec times_power_of_two(Vec x, Power power);  // at kLowest, zero or a subnormal number
VITOPS_INLINE Vec load(const BFloat16* from);
VITOPS_INLINE Vec load(const Float16* from);
VITOPS_INLINE void store(BFloat16* to, Vec x);
VITOPS_INLINE void store(Float16* to, Vec x);
VITOPS_INLINE void store_low_bytes(uint8_t* to, Bits x);
// These serve int8 products, which 128-bit vectors go without. In each lane, a's four bytes are unsigned and b's
// signed.
VITOPS_INLINE Bits dot_bytes(Bits a, Bits b, Bits sum);  // with VNNI
VITOPS_INLINE Bits dot_bytes_by_pairs(Bits a, Bits b);   // each two products are summed in 16 bits, and saturate
VITOPS_INLINE uint32_t sign_bits(Ints x);
VITOPS_INLINE Shorts load_signed_bytes(const uint8_t* from);
VITOPS_INLINE Bits dot_shorts(Shorts a, Shorts b);

VITOPS_INLINE Vec load(const float* from) {
  Vec x;
  memcpy(&x, from, sizeof x);
  return x;
}

VITOPS_INLINE void store(float* to, Vec x) { memcpy(to, &x, sizeof x); }

// Each lane's nearest bfloat16, ties to even, in its low half.
VITOPS_INLINE Bits bfloat16_bits(Vec x) {
  Bits bits = (Bits)x;
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

// How many lanes of a vector are in memory.
struct AllLanes {};
struct FirstLanes {
  int64_t count;
};

template <class T>
VITOPS_INLINE Vec load(const T* from, AllLanes) {
  return load(from);
}

template <class T>
VITOPS_INLINE void store(T* to, Vec x, AllLanes) {
  store(to, x);
}

template <class T>
__attribute__((noinline)) Vec load(const T* from, FirstLanes lanes) {
  T padded[kLanes] = {};
  memcpy(padded, from, lanes.count * sizeof(T));
  return load(padded);
}

template <class T>
__attribute__((noinline)) void store(T* to, Vec x, FirstLanes lanes) {
  T padded[kLanes];
  store(padded, x);
  memcpy(to, padded, lanes.count * sizeof(T));
}

// Covers `count` elements with `body(offset, lanes)`. The last vector overlaps the one before it, which needs no
// masks, so `body` must not write what it reads.
template <class Body>
VITOPS_INLINE void each_vector(int64_t count, Body body) {
  if (count < kLanes) return body(0, FirstLanes{count});
  const int64_t last = count - kLanes;
  for (int64_t offset = 0; offset < last; offset += kLanes) body(offset, AllLanes{});
  body(last, AllLanes{});
}

using LaneSequence = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
constexpr Ints as_vector(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

constexpr Ints lane_numbers() { return as_vector(LaneSequence{}); }

template <class Pattern, int... kLane>
VITOPS_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::source(kLane)...});
#endif
}

// Lane i of the result is lane `Pattern::source(i)` of a followed by b.
template <class Pattern>
VITOPS_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pattern>(a, b, LaneSequence{});
}

// Within each group of kGroup lanes, the first or second halves of a and b, taking turns.
template <int kGroup, int kHalf>
struct Zip {
  static constexpr int source(int lane) {
    return lane % 2 * kLanes + lane / kGroup * kGroup + kHalf * kGroup / 2 + lane % kGroup / 2;
  }
};

// The even or odd groups of kGroup lanes of a, then those of b.
template <int kGroup, int kOdd>
struct Unzip {
  static constexpr int source(int lane) { return (lane / kGroup * 2 + kOdd) * kGroup + lane % kGroup; }
};

// Two rounds transpose each 4 x 4 block, and the rest move whole blocks. Every shuffle is one instruction.
VITOPS_INLINE void transpose(Vec (&rows)[kLanes]) {
  VITOPS_UNROLL for (int first = 0; first < kLanes; first += 4) {
    Vec* four = rows + first;
    VITOPS_UNROLL for (int round = 0; round < 2; ++round) {
      Vec a = four[0], b = four[1], c = four[2], d = four[3];
      four[0] = shuffle<Zip<4, 0>>(a, c);
      four[1] = shuffle<Zip<4, 1>>(a, c);
      four[2] = shuffle<Zip<4, 0>>(b, d);
      four[3] = shuffle<Zip<4, 1>>(b, d);
    }
  }
  VITOPS_UNROLL for (int distance = 4; distance < kLanes; distance *= 2) {
    VITOPS_UNROLL for (int row = 0; row < kLanes; ++row) {
      if (row & distance) continue;
      Vec a = rows[row], b = rows[row | distance];
      rows[row] = shuffle<Unzip<4, 0>>(a, b);
      rows[row | distance] = shuffle<Unzip<4, 1>>(a, b);
    }
  }
}

}  // namespace
}  // namespace vitops
