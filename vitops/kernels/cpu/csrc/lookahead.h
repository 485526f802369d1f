// Brings rows into the cache while products run.
//
// One head's rows lie kilobytes apart in a packed tensor, where no hardware prefetcher follows them. Without this, a
// 64-token segment spends up to a quarter of its time waiting for memory.
#pragma once

#include "vector.h"

namespace vitops {
namespace {

constexpr int kFirstLevel = 3, kSecondLevel = 2;

// By default into the second-level cache: the first holds the running product's operands.
template <int kLevel = kSecondLevel>
VITOPS_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<void*>(address), 0, kLevel);
}

// The element may lie outside any array.
template <int kLevel = kSecondLevel, class T>
VITOPS_INLINE void prefetch(const T* from, int64_t offset) {
  prefetch<kLevel>(reinterpret_cast<uintptr_t>(from) + offset * sizeof(T));
}

class Lookahead {
 public:
  // Forgets what was not fetched in time.
  void clear() { count_ = rows_ = 0; }

  // `x` is a Source or a Target. What is added last comes first.
  template <class Rows>
  void add(const Rows& x, Range tokens) {
    if (size(tokens) <= 0 || !x.is_dense() || count_ == kStreams) return;
    constexpr int64_t kItem = sizeof *x.data;
    const uintptr_t first = reinterpret_cast<uintptr_t>(x.data + tokens.begin * x.token_stride);
    streams_[count_++] = {first, x.token_stride * kItem, x.channels * kItem, size(tokens), 0};
    rows_ += size(tokens);
  }

  // Spreads the rows over this many calls of `step`. A burst would fill the queue of misses, and stall.
  void pace(int64_t steps) { rows_per_step_ = divide_up(rows_, most(steps, 1)); }

  VITOPS_INLINE void step() {
    if (count_ == 0) return;
    Stream& stream = streams_[count_ - 1];
    const int64_t rows = least(rows_per_step_, stream.rows), stride = stream.stride, bytes = stream.bytes;
    uintptr_t row = stream.row;
    if (stream.touched < rows) {
      // Each row has a page of its own, and even a prefetch waits for the page walk. Several walks run side by side.
      stream.touched = least(most(rows, kTouched), stream.rows);
      for (int64_t i = 0; i < stream.touched; ++i) prefetch(row + i * stride);
    }
    stream.touched -= rows;
    for (int64_t i = 0; i < rows; ++i, row += stride) {
      for (uintptr_t line = row & -kCacheLine; line < row + bytes; line += kCacheLine) prefetch(line);
    }
    stream.row = row;
    stream.rows -= rows;
    if (stream.rows == 0) --count_;
  }

 private:
  static constexpr int64_t kStreams = 8, kTouched = 8;

  struct Stream {
    uintptr_t row;
    int64_t stride, bytes, rows, touched;
  };

  Stream streams_[kStreams];
  int64_t count_ = 0, rows_ = 0, rows_per_step_ = 0;
};

}  // namespace
}  // namespace vitops
