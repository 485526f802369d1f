// The entry points: check a call, cut it into pieces, and run them on the chosen instruction set's kernels.
// Built with baseline flags, so it runs on any processor.
#include "processor.h"
#include "schedule.h"
#include "segments.h"

namespace vitops {
namespace {

// Sizes of scratch memory cannot overflow below this.
constexpr int64_t kLargestHead = 1 << 24;
// Keys are packed again for each piece. At this many queries that costs about 1%.
constexpr int64_t kLongestPiece = 2048;
// Packing a row costs about as much as meeting this many others.
constexpr int64_t kPackingCost = 16;

bool is_valid(const Launch& launch) {
  return launch.isa >= 0 && launch.isa <= vitops_widest_isa() && launch.dtype >= 0 && launch.dtype < kDtypeCount &&
         (launch.threads == 1 || (launch.threads > 1 && launch.parallel));
}

bool is_head_size(int64_t channels) { return channels > 0 && channels <= kLargestHead; }
bool fit(const Tables& tables, int64_t head_size) { return tables.pairs >= 0 && tables.pairs <= head_size / 2; }
bool is_valid(const Offsets& offsets) { return offsets.item_bytes == 4 || offsets.item_bytes == 8; }

bool has_valid_changes(const Attention& call) {
  const Changes& changes = call.changes;
  if (changes.rows == 0 && changes.columns == 0) return true;
  return is_head_size(changes.rows) && is_head_size(changes.columns) && !changes.slopes && call.left < 0 &&
         call.right < 0;
}

Status status_of(const Attention& call, const Segments& segments) {
  const bool fits = call.changes.rows == 0 || segments.most_keys() <= call.changes.rows * call.changes.columns;
  return segments.status() == kOk && !fits ? kBadArgument : segments.status();
}

bool is_valid(const Attention& call) {
  return has_valid_changes(call) && is_valid(call.launch) && is_valid(call.q_offsets) && is_valid(call.k_offsets) &&
         call.segments >= 0 && call.tokens >= 0 && call.keys >= 0 && call.heads > 0 && call.key_heads > 0 &&
         call.heads % call.key_heads == 0 && is_head_size(call.head_size) && is_head_size(call.value_size);
}

const Kernels& kernels_of(const Launch& launch) { return kernels_of(launch.isa, launch.dtype); }
int64_t item_bytes(const Launch& launch) { return launch.dtype == kFloat32 ? 4 : 2; }

void zero_rows(void* x, Range rows, int64_t row_items, const Launch& launch) {
  const int64_t row_bytes = row_items * item_bytes(launch);
  memset(static_cast<char*>(x) + rows.begin * row_bytes, 0, size(rows) * row_bytes);
}

// Of one head of a segment.
double cost(const Attention& call, const Segment& segment) {
  const int64_t keys_seen = least(segment.keys, segment.band.high - segment.band.low + 1);
  const double rows = double(segment.queries + segment.keys);
  return (double(segment.queries) * keys_seen + kPackingCost * rows) * (call.head_size + call.value_size);
}

// A segment's work: `heads` heads, each cut into parts of `step` rows. A piece joins parts up to `longest` rows.
struct Cut {
  int64_t heads, rows, step, longest;
  double head_cost;

  int64_t parts() const { return divide_up(rows, step); }

  // Calls `body(head, rows)` with the pieces of `items`.
  template <class Body>
  void each_piece(Range items, Body body) const {
    each_part(items, parts(), [&](Range part) {
      const int64_t head = part.begin / parts(), first = head * parts();
      const int64_t end = least((part.end - first) * step, rows);
      for (int64_t begin = (part.begin - first) * step, length; begin < end; begin += length) {
        // Even lengths, so that no short piece packs all the keys for a few queries.
        length = round_up(divide_up(end - begin, divide_up(end - begin, longest)), step);
        body(head, Range{begin, least(begin + length, end)});
      }
    });
  }
};

// Runs `pass` on `piece_of(segment, head, rows)` for all the pieces of each `cut_of(segment)`.
template <class Call, class Piece, class CutOf, class PieceOf>
Status run_pieces(const Call& call, const Segments& segments, const Extent& extent, const Pass<Call, Piece>& pass,
                  CutOf cut_of, PieceOf piece_of) {
  Schedule schedule(call.launch, segments.count(), [&](int64_t index) {
    const Cut cut = cut_of(segments[index]);
    return Group{cut.heads * cut.parts(), cut.head_cost / cut.parts()};
  });
  return schedule.run(pass.scratch_bytes(call, extent), [&](auto each_group, char* scratch) {
    const FlushSubnormals flush;
    // Each piece runs once the next is known.
    Piece waiting = {};
    each_group([&](int64_t index, Range items) {
      cut_of(segments[index]).each_piece(items, [&](int64_t head, Range rows) {
        const Piece next = piece_of(segments[index], head, rows);
        if (waiting.segment) pass.run(call, extent, waiting, &next, scratch);
        waiting = next;
      });
    });
    if (waiting.segment) pass.run(call, extent, waiting, nullptr, scratch);
  });
}

// No more than a thread's share, so that scratch memory over all threads stays in proportion to the inputs.
int64_t longest_piece(const Attention& call, const Segments& segments, int64_t step) {
  const int64_t share = divide_up(call.tokens * call.heads, 2 * call.launch.threads);
  return round_up(most(least(least(segments.most_queries(), kLongestPiece), share), 1), step);
}

Status forward(const Forward& call, Segments& segments) {
  ask_for_huge_pages(call.out, call.tokens * call.heads * call.value_size * item_bytes(call.launch));
  segments.each_unused_queries(call.tokens, [&](Range rows) {
    zero_rows(call.out, rows, call.heads * call.value_size, call.launch);
    for (int64_t head = 0; head < call.heads; ++head) {
      for (int64_t row = rows.begin; row < rows.end; ++row) call.lse[head * call.tokens + row] = -__builtin_inff();
    }
  });
  // Slopes and tables belong to one head, and a folded segment holds several.
  if (!call.changes.slopes && call.changes.rows == 0) segments.fold_lone_queries(call.heads / call.key_heads);
  const Kernels& kernels = kernels_of(call.launch);
  const Extent extent = {longest_piece(call, segments, kernels.tile), segments.most_keys(), 0, 0};
  return run_pieces(
      call, segments, extent, kernels.forward,
      [&](const Segment& segment) {
        const int64_t heads = segment.is_folded ? call.key_heads : call.heads;
        return Cut{heads, segment.queries, kernels.tile, extent.queries, cost(call, segment)};
      },
      [](const Segment& segment, int64_t head, Range queries) {
        return ForwardPiece{&segment, head, queries};
      });
}

// One thread takes a whole key head of a segment, and gets all three gradients from five products. Where that
// would leave threads idle, the head is split twice: by keys for their gradients, then by queries for theirs.
// That takes seven products, but shares no sum between threads, and gives the same bits.
// Only segments whose key count is in `lengths` are run.
Status backward_pieces(const Backward& call, const Segments& segments, const Kernels& kernels, Range lengths) {
  auto is_taken = [&](const Segment& segment) { return segment.keys >= lengths.begin && segment.keys < lengths.end; };
  const int64_t group = call.heads / call.key_heads, longest = longest_piece(call, segments, kernels.block);
  auto head_cost = [&](const Segment& segment) { return cost(call, segment) * 5 / 2; };
  // Whole heads run in waves, in pack order. Later segments fill the threads that a last wave leaves idle.
  const int64_t slots = round_up(call.key_heads, call.launch.threads);
  const Buffer<bool> splits(segments.count());
  if (splits.failed()) return kOutOfMemory;
  double later = 0;
  for (int64_t index = segments.count() - 1; index >= 0; --index) {
    const double whole = is_taken(segments[index]) ? group * head_cost(segments[index]) : 0;
    splits[index] = whole > 2 * kLeastStretch && slots * whole > call.key_heads * whole * 7 / 5 + later;
    later += call.key_heads * whole;
  }
  auto is_split = [&](const Segment& segment) { return splits[&segment - segments.begin()]; };

  // A packed key takes five rows of memory.
  const int64_t panel_keys = most(call.keys * call.key_heads / (5 * call.launch.threads), 128);
  Extent extent = {segments.most_queries(), least(segments.most_keys(), lengths.end), 0, panel_keys};
  bool any_split = false;
  for (const Segment& segment : segments) {
    if (!is_taken(segment)) continue;
    any_split |= is_split(segment);
    const int64_t rows = is_split(segment) ? longest : group * round_up(segment.queries, kernels.block);
    extent.query_gradients = most(extent.query_gradients, rows);
  }

  const Status status = run_pieces(
      call, segments, extent, kernels.backward,
      [&](const Segment& segment) {
        const int64_t step = is_split(segment) ? kernels.tile : segment.keys;
        return Cut{is_taken(segment) ? call.key_heads : 0, segment.keys, step, segment.keys,
                   group * head_cost(segment)};
      },
      [&](const Segment& segment, int64_t key_head, Range keys) {
        const Range heads = {key_head * group, (key_head + 1) * group};
        return BackwardPiece{&segment, heads, {0, segment.queries}, keys, !is_split(segment), true};
      });
  if (status != kOk || !any_split) return status;
  return run_pieces(
      call, segments, extent, kernels.backward,
      [&](const Segment& segment) {
        return Cut{is_split(segment) ? call.heads : 0, segment.queries, kernels.block, longest, head_cost(segment)};
      },
      [](const Segment& segment, int64_t head, Range queries) {
        return BackwardPiece{&segment, {head, head + 1}, queries, {0, segment.keys}, true, false};
      });
}

Status backward(const Backward& call, const Segments& segments) {
  segments.each_unused_queries(call.tokens, [&](Range rows) {
    zero_rows(call.grad_q, rows, call.heads * call.head_size, call.launch);
    if (call.changes.rows == 0) return;
    zero_rows(call.grad_row_bias, rows, call.heads * call.changes.rows, call.launch);
    zero_rows(call.grad_column_bias, rows, call.heads * call.changes.columns, call.launch);
  });
  segments.each_unused_keys(call.keys, [&](Range rows) {
    zero_rows(call.grad_k, rows, call.key_heads * call.head_size, call.launch);
    zero_rows(call.grad_v, rows, call.key_heads * call.value_size, call.launch);
  });
  const Kernels& kernels = kernels_of(call.launch);
  if (call.launch.isa != kAvx512Bf16 || call.launch.dtype != kBFloat16) {
    return backward_pieces(call, segments, kernels, {0, INT64_MAX});
  }
  // That build rounds weights to bfloat16. Over few keys the error does not average out, and there is little to gain.
  constexpr int64_t kFewKeys = 48;
  const Status status = backward_pieces(call, segments, kernels_of(kAvx512, kBFloat16), {0, kFewKeys});
  return status == kOk ? backward_pieces(call, segments, kernels, {kFewKeys, INT64_MAX}) : status;
}

Status rotary(const Rotary& call) {
  constexpr double kChannelCost = 32;  // bound by memory, not by arithmetic
  const Group tokens = {call.batch * call.tokens, kChannelCost * call.heads * call.head_size};
  Schedule schedule(call.launch, 1, [&](int64_t) { return tokens; });
  return schedule.run(call.head_size * item_bytes(call.launch), [&](auto each_group, char* scratch) {
    each_group([&](int64_t, Range items) { kernels_of(call.launch).rotary(call, items, scratch); });
  });
}

Status round_rows(const Rounding& call) {
  constexpr double kChannelCost = 32;
  ask_for_huge_pages(call.codes, call.tokens * call.width);
  const RoundingKernel& kernel = kernels_of(call.launch).rounding;
  Schedule schedule(call.launch, 1, [&](int64_t) { return Group{call.tokens, kChannelCost * call.width}; });
  return schedule.run(kernel.scratch_bytes(call), [&](auto each_group, char* scratch) {
    const FlushSubnormals flush;
    each_group([&](int64_t, Range tokens) { kernel.run(call, tokens, scratch); });
  });
}

Status linear(const Linear& call, const LinearKernel& kernel) {
  ask_for_huge_pages(call.out, call.tokens * call.outputs * item_bytes(call.launch));
  // Stretches of tokens are even in length. Each is packed by every thread that meets it, so threads get their own.
  const int64_t tiles = divide_up(call.tokens, kernel.tile), blocks = divide_up(call.outputs, kernel.block);
  const int64_t wanted = most(divide_up(call.tokens, kernel.most_tokens(call)), least(tiles, call.launch.threads));
  const int64_t length = divide_up(tiles, wanted) * kernel.tile;
  const Group pieces = {divide_up(call.tokens, length) * blocks, double(length) * kernel.block * call.inputs};
  Schedule schedule(call.launch, 1, [&](int64_t) { return pieces; });
  return schedule.run(kernel.scratch_bytes(call, length), [&](auto each_group, char* scratch) {
    const FlushSubnormals flush;
    each_group([&](int64_t, Range items) {
      each_part(items, blocks, [&](Range part) {
        const int64_t first = part.begin / blocks * length, block = part.begin % blocks;
        const Range outputs = {block * kernel.block, least((block + size(part)) * kernel.block, call.outputs)};
        kernel.run(call, {first, least(first + length, call.tokens)}, outputs, scratch);
      });
    });
  });
}

// Rounds the rows of x, and multiplies their codes.
Status linear_of_floats(const Linear& call) {
  const Buffer<uint8_t> codes(call.tokens * call.inputs), zero_points(call.tokens);
  const Buffer<float> scales(call.tokens);
  if (codes.failed() || zero_points.failed() || scales.failed()) return kOutOfMemory;
  const Rounding rounding = {call.launch, call.tokens, call.channels, call.inputs,  call.x.stride,      0,
                             call.x.data, nullptr,     nullptr,       codes.data(), zero_points.data(), scales.data()};
  if (const int64_t status = call.x.is_transposed ? kBadArgument : vitops_round(&rounding)) return Status(status);
  Linear rounded = call;
  rounded.channels = 0;
  rounded.x = {codes.data(), call.inputs, 0};
  rounded.zero_points = zero_points.data();
  rounded.scales = scales.data();
  return Status(vitops_linear(&rounded));
}

Status cached(const Cached& call) {
  // Each length is read once, so nothing that the caller does meanwhile can move a row out of bounds.
  const Buffer<Range> seen(call.batch);
  if (seen.failed()) return kOutOfMemory;
  int64_t most_pieces = 0;
  for (int64_t row = 0; row < call.batch; ++row) {
    Range& keys = seen[row];
    keys = {call.starts.data ? offset_at(call.starts, row) : 0, call.lengths.data ? offset_at(call.lengths, row) : call.keys};
    if (keys.begin < 0 || keys.begin > keys.end || keys.end > call.keys) return kBadOffsets;
    if (call.left >= 0) keys.begin = most(keys.begin, keys.end - call.queries - call.left);
    most_pieces = most(most_pieces, divide_up(size(keys), kCachedKeys));
  }
  const int64_t group = call.heads / call.key_heads, piece_floats = call.queries * group * partial_floats(call);
  const Buffer<float> partials(call.batch * call.key_heads * most_pieces * piece_floats);
  if (partials.failed()) return kOutOfMemory;
  auto pieces = [&](int64_t row) { return divide_up(size(seen[row]), kCachedKeys); };
  auto partials_of = [&](int64_t row, int64_t key_head) {
    return partials.data() + (row * call.key_heads + key_head) * most_pieces * piece_floats;
  };

  const CachedKernel& kernel = kernels_of(call.launch).cached;
  constexpr double kReadingCost = 16;  // of an item, in multiply-adds
  const double key_cost = (kReadingCost + call.queries * group) * (call.head_size + call.value_size);
  Schedule attending(call.launch, call.batch, [&](int64_t row) {
    return Group{call.key_heads * pieces(row), key_cost * least(size(seen[row]), kCachedKeys)};
  });
  const Status status = attending.run(kernel.scratch_bytes(call), [&](auto each_group, char* scratch) {
    const FlushSubnormals flush;
    each_group([&](int64_t row, Range items) {
      for (int64_t item = items.begin; item < items.end; ++item) {
        const int64_t key_head = item / pieces(row), index = item % pieces(row), end = seen[row].end;
        const int64_t first = seen[row].begin + index * kCachedKeys;
        const Range keys = {first, least(first + kCachedKeys, end)};
        kernel.run(call, {row, key_head, keys, end, partials_of(row, key_head) + index * piece_floats}, scratch);
      }
    });
  });
  if (status != kOk) return status;
  const int64_t queries = call.queries * call.heads;
  Schedule joining(call.launch, call.batch, [&](int64_t row) {
    return Group{queries, kReadingCost * (pieces(row) + 1) * call.value_size};
  });
  return joining.run(0, [&](auto each_group, char*) {
    const FlushSubnormals flush;
    each_group([&](int64_t row, Range items) {
      for (int64_t item = items.begin; item < items.end; ++item) {
        const int64_t token = item / call.heads, head = item % call.heads;
        float* first = partials_of(row, head / group) + (token * group + head % group) * partial_floats(call);
        kernel.join(call, first, pieces(row), piece_floats, row * queries + item);
      }
    });
  });
}

// Asked once: under a hypervisor each question takes tens of microseconds.
std::atomic<int64_t> widest_isa{-1};

}  // namespace

int64_t vitops_abi_version() { return kAbiVersion; }

int64_t vitops_struct_bytes(int64_t index) {
  constexpr int64_t kSizes[] = {sizeof(Launch), sizeof(Forward),  sizeof(Backward),
                                sizeof(Rotary), sizeof(Rounding), sizeof(Linear), sizeof(Cached)};
  return index >= 0 && index < 7 ? kSizes[index] : 0;
}

int64_t vitops_widest_isa() {
  if (widest_isa < 0) widest_isa = find_widest_isa();
  return widest_isa;
}

int64_t vitops_fastest_isa() {
  const int64_t widest = vitops_widest_isa();
  return widest == kAvx512Bf16 && has_slow_bf16_products() ? kAvx512 : widest;
}

int64_t vitops_has_amx(int64_t dtype) { return has_amx(dtype); }

int64_t vitops_has_vnni(int64_t isa) {
  return isa >= 0 && isa <= vitops_widest_isa() && has_vnni(isa) && kernels_of(isa, kFloat32).linear.vnni.run;
}

int64_t vitops_forward(const Forward* call) {
  if (!is_valid(*call) || !fit(call->tables, call->head_size)) return kBadArgument;
  Segments segments(*call);
  const Status status = status_of(*call, segments);
  return status == kOk ? forward(*call, segments) : status;
}

int64_t vitops_backward(const Backward* call) {
  if (!is_valid(*call)) return kBadArgument;
  const Segments segments(*call);
  const Status status = status_of(*call, segments);
  return status == kOk ? backward(*call, segments) : status;
}

int64_t vitops_rotary(const Rotary* call) {
  const bool has_sizes = call->batch >= 0 && call->tokens >= 0 && call->heads > 0 && is_head_size(call->head_size);
  return is_valid(call->launch) && has_sizes && fit(call->tables, call->head_size) ? rotary(*call) : kBadArgument;
}

int64_t vitops_round(const Rounding* call) {
  // The width is a power of two, of at least the widest vector, times a number under 16.
  const int64_t block = call->width > 0 ? call->width & -call->width : 0;
  const bool has_sizes = call->tokens >= 0 && is_head_size(call->channels) && is_head_size(call->width) &&
                         call->channels <= call->width && block >= 16 && call->width / block < 16;
  return is_valid(call->launch) && has_sizes ? round_rows(*call) : kBadArgument;
}

int64_t vitops_linear(const Linear* call) {
  const bool has_sizes = call->tokens > 0 && call->outputs > 0 && is_head_size(call->inputs);
  if (!is_valid(call->launch) || !has_sizes) return kBadArgument;
  if (call->channels) return call->weight_scales ? linear_of_floats(*call) : kBadArgument;
  const bool is_few = call->tokens <= kFewTokens && !call->x.is_transposed && !call->weight.is_transposed;
  const auto& kernels = is_few ? kernels_of(call->launch).few_tokens : kernels_of(call->launch).linear;
  const LinearKernel& kernel = !call->weight_scales ? kernels.floats : call->uses_vnni ? kernels.vnni : kernels.int8;
  const int64_t per_word = call->weight_scales ? 4 : 4 / item_bytes(call->launch);
  auto is_readable = [&](const Matrix& matrix) {
    return is_few || (matrix.is_transposed ? per_word == 1 : (call->inputs | matrix.stride) % per_word == 0);
  };
  return kernel.run && is_readable(call->x) && is_readable(call->weight) ? linear(*call, kernel) : kBadArgument;
}

int64_t vitops_cached(const Cached* call) {
  auto is_usable = [](const Offsets& offsets) { return !offsets.data || is_valid(offsets); };
  const bool has_sizes = call->batch >= 0 && call->queries > 0 && call->keys >= 0 && call->heads > 0 &&
                         call->key_heads > 0 && call->heads % call->key_heads == 0 && is_head_size(call->head_size) &&
                         is_head_size(call->value_size);
  const bool is_taken = is_valid(call->launch) && has_sizes && is_usable(call->lengths) && is_usable(call->starts);
  return is_taken ? cached(*call) : kBadArgument;
}

int64_t vitops_spin(const Launch* launch, int64_t rounds) {
  return is_valid(*launch) ? kernels_of(*launch).spin(rounds) : 0;
}

}  // namespace vitops
