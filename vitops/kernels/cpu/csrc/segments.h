// From offsets and a window to the segments that kernels see.
#pragma once

#include <string.h>

#include "buffer.h"

namespace vitops {
namespace {

inline int64_t offset_at(const Offsets& offsets, int64_t index) {
  if (offsets.item_bytes == 4) return static_cast<const int32_t*>(offsets.data)[index * offsets.stride];
  return static_cast<const int64_t*>(offsets.data)[index * offsets.stride];
}

class Segments {
 public:
  // Each offset is read once, so nothing that the caller does meanwhile can move a segment out of bounds.
  explicit Segments(const Attention& call) : segments_(call.segments) {
    status_ = segments_.failed() ? kOutOfMemory : read(call);
  }

  Status status() const { return status_; }
  int64_t count() const { return count_; }
  const Segment& operator[](int64_t index) const { return segments_[index]; }
  const Segment* begin() const { return segments_.data(); }
  const Segment* end() const { return segments_.data() + count_; }
  int64_t most_queries() const { return most_queries_; }
  int64_t most_keys() const { return most_keys_; }

  // For the forward pass, after which no row counts as unused. A lone query sees every key that is left in its segment.
  void fold_lone_queries(int64_t group) {
    for (int64_t index = 0; index < count_; ++index) {
      Segment& segment = segments_[index];
      if (segment.queries > 1 || group == 1) continue;
      segment = {segment.index, segment.first_query,    group, segment.first_key,
                 segment.keys,  {-group, segment.keys}, true};
      most_queries_ = most(most_queries_, group);
    }
  }

  // Calls `body` with each run of rows that no segment holds.
  template <class Body>
  void each_unused_queries(int64_t tokens, Body body) const {
    each_gap(&Segment::first_query, &Segment::queries, tokens, body);
  }
  template <class Body>
  void each_unused_keys(int64_t keys, Body body) const {
    each_gap(&Segment::first_key, &Segment::keys, keys, body);
  }

 private:
  Status read(const Attention& call) {
    Range queries = {0, offset_at(call.q_offsets, 0)}, keys = {0, offset_at(call.k_offsets, 0)};
    if (queries.end != 0 || keys.end != 0) return kBadOffsets;
    for (int64_t index = 1; index <= call.segments; ++index) {
      queries = {queries.end, offset_at(call.q_offsets, index)};
      keys = {keys.end, offset_at(call.k_offsets, index)};
      if (queries.end < queries.begin || queries.end > call.tokens) return kBadOffsets;
      if (keys.end < keys.begin || keys.end > call.keys) return kBadOffsets;
      if (size(queries) > 0 && size(keys) > 0) add(index - 1, queries, keys, call.left, call.right);
    }
    return kOk;
  }

  void add(int64_t index, Range queries, Range keys, int64_t left, int64_t right) {
    const int64_t open = size(queries) + size(keys);
    left = left < 0 ? open : least(left, open);
    right = right < 0 ? open : least(right, open);
    // The last query lines up with the last key, so only the first queries or the first keys can be left out.
    const int64_t query_count = least(size(queries), size(keys) + right);
    const int64_t key_count = least(size(keys), size(queries) + left);
    const int64_t shift = key_count - query_count;
    segments_[count_++] = {index,     queries.end - query_count,    query_count, keys.end - key_count,
                           key_count, {shift - left, shift + right}};
    most_queries_ = most(most_queries_, query_count);
    most_keys_ = most(most_keys_, key_count);
  }

  template <class Body>
  void each_gap(int64_t Segment::*first, int64_t Segment::*length, int64_t rows, Body body) const {
    int64_t used = 0;
    for (int64_t index = 0; index < count_; ++index) {
      const Segment& segment = segments_[index];
      if (used < segment.*first) body(Range{used, segment.*first});
      used = segment.*first + segment.*length;
    }
    if (used < rows) body(Range{used, rows});
  }

  Buffer<Segment> segments_;
  int64_t count_ = 0, most_queries_ = 0, most_keys_ = 0;
  Status status_;
};

}  // namespace
}  // namespace vitops
