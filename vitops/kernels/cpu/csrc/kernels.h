// What the driver, built with baseline flags, asks of each instruction set's build.
//
// Code that both sides include sits in an anonymous namespace and uses no out-of-line template of the standard
// library. Otherwise the linker could keep the AVX-512 copy of a function for a processor that lacks AVX-512.
//
// A new instruction set needs an isa_* file, a row in setup.py, and its name in abi.h, processor.h and library.py.
#pragma once

#include "abi.h"

namespace vitops {

struct Range {
  int64_t begin, end;
};

// Index i on one side sees index j on the other if low <= j - i <= high.
struct Band {
  int64_t low, high;
};

// A segment less its queries that see no key and its keys that no query sees. Those are never read.
struct Segment {
  int64_t index;  // This counts the empty ones too.
  int64_t first_query, queries, first_key, keys;
  Band band;  // from queries to keys
  // It has one query, and the heads that share a key head stand as its `queries`. So its keys are packed once for all.
  bool is_folded = false;
};

// Some of one head's queries, starting at a multiple of `Kernels::tile`.
struct ForwardPiece {
  const Segment* segment;
  int64_t head;
  Range queries;
};

// Some heads that share a key head. Queries start at a multiple of `Kernels::block`, keys of `Kernels::tile`.
// A piece that wants one side's gradients covers the whole of the other side.
struct BackwardPiece {
  const Segment* segment;
  Range heads, queries, keys;
  bool wants_queries, wants_keys;
};

// The most that any piece of a call holds. Scratch memory is sized by it.
struct Extent {
  int64_t queries, keys;
  int64_t query_gradients;  // rows, over all of a piece's heads, each head's rounded up to `Kernels::block`
  int64_t panel_keys;       // that the backward pass may pack at once
};

template <class Call, class Piece>
struct Pass {
  int64_t (*scratch_bytes)(const Call&, const Extent&);
  // `next`, which may be null, is only prefetched.
  void (*run)(const Call&, const Extent&, const Piece& piece, const Piece* next, char* scratch);
};

// A piece is some tokens and some outputs. Pieces are fastest in multiples of `tile` and of `block`.
// All is zero in one that an instruction set lacks.
struct LinearKernel {
  int64_t tile, block;
  int64_t (*most_tokens)(const Linear&);
  int64_t (*scratch_bytes)(const Linear&, int64_t tokens);
  void (*run)(const Linear&, Range tokens, Range outputs, char* scratch);
};

struct RoundingKernel {
  int64_t (*scratch_bytes)(const Rounding&);
  void (*run)(const Rounding&, Range tokens, char* scratch);
};

// Up to this many tokens, a linear layer takes as long as its weights take to read.
constexpr int64_t kFewTokens = 16;
// A cache is cut into pieces of this many keys whatever the count of threads, so that the bits do not depend on it.
constexpr int64_t kCachedKeys = 256;

struct CachedPiece {
  int64_t row, key_head;
  Range keys;
  int64_t end;      // of the row's keys
  float* partials;  // for each query, token by token, `partial_floats`
};

struct CachedKernel {
  int64_t (*scratch_bytes)(const Cached&);
  void (*run)(const Cached&, const CachedPiece&, char* scratch);
  void (*join)(const Cached&, float* partials, int64_t count, int64_t stride, int64_t query);
};

// For one instruction set and one dtype. Each runs on one thread, in the scratch memory that it is given.
struct Kernels {
  int64_t tile, block;
  Pass<Forward, ForwardPiece> forward;
  Pass<Backward, BackwardPiece> backward;
  void (*rotary)(const Rotary&, Range tokens, char* scratch);  // scratch holds one row of x
  int64_t (*spin)(int64_t rounds);
  RoundingKernel rounding;
  CachedKernel cached;
  struct {
    LinearKernel floats, int8, vnni;
  } linear, few_tokens;
};

extern const Kernels kPortableKernels[kDtypeCount], kAvx2Kernels[kDtypeCount], kAvx512Kernels[kDtypeCount];
extern const Kernels kAvx512Bf16Kernels;  // bfloat16 only

namespace {

constexpr int64_t kCacheLine = 64;

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t divide_up(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return divide_up(n, step) * step; }
constexpr int64_t round_down(int64_t n, int64_t step) { return n / step * step; }
constexpr int64_t size(Range range) { return range.end - range.begin; }
constexpr Range overlap(Range a, Range b) { return {most(a.begin, b.begin), least(a.end, b.end)}; }
// Query i lines up with key i + shift.
constexpr int64_t shift_of(const Segment& segment) { return segment.keys - segment.queries; }
constexpr Band reversed(Band band) { return {-band.high, -band.low}; }

// The largest score, the sum of the weights, and the weighted sum of the values.
constexpr int64_t partial_floats(const Cached& call) { return 2 + call.value_size; }

// Calls `body` with each part of `range` between multiples of `step`.
template <class Body>
inline void each_part(Range range, int64_t step, Body body) {
  for (int64_t begin = range.begin, end; begin < range.end; begin = end) {
    end = least(round_down(begin, step) + step, range.end);
    body(Range{begin, end});
  }
}

}  // namespace
}  // namespace vitops
