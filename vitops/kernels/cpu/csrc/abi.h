// The C interface. structs.py mirrors these structs with no padding, so every field is 8 bytes wide.
#pragma once

#include <stdint.h>

namespace vitops {

// Raise it here and in library.py whenever this file changes meaning.
constexpr int64_t kAbiVersion = 8;

enum Isa : int64_t { kPortable, kAvx2, kAvx512, kAvx512Bf16, kIsaCount };
enum Dtype : int64_t { kFloat32, kBFloat16, kFloat16, kDtypeCount };
enum Activation : int64_t { kNone, kGelu, kTanhGelu, kQuickGelu, kSilu };
enum Status : int64_t { kOk, kOutOfMemory, kBadOffsets, kBadArgument };

// `GOMP_parallel` of the OpenMP runtime that PyTorch has loaded. Linking one of our own could start a second pool.
using Parallel = void (*)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);

struct Launch {
  int64_t isa, dtype, threads;
  Parallel parallel;
};

// [T, H, D]. All strides are in elements.
struct Tensor {
  const void* data;
  int64_t token_stride, head_stride, channel_stride;
};

// [H, T], float32.
struct RowValues {
  const float* data;
  int64_t head_stride, token_stride;
};

// [S + 1] integers of 4 or 8 bytes. They are checked here again.
struct Offsets {
  const void* data;
  int64_t stride, item_bytes;
};

// [T, pairs], float32, with neighbouring columns. No pairs, no rotation.
struct Tables {
  const float *cos, *sin;
  int64_t cos_stride, sin_stride, pairs, interleaved;
};

// What is done to each scaled score. All is zero in a call that does nothing.
struct Changes {
  double softcap;
  const float* slopes;  // [S, H]
  int64_t segment_stride, head_stride;
  int64_t rows, columns;  // A call with a grid has no slopes and no window.
  Tensor row_bias, column_bias;
};

struct Attention {
  Launch launch;
  int64_t tokens, heads, head_size, keys, key_heads, value_size, segments, left, right;
  double scale;
  Tensor q, k, v;
  Offsets q_offsets, k_offsets;
  Changes changes;
};

// Outputs are contiguous, here and below.
struct Forward : Attention {
  Tables tables;
  void* out;
  float* lse;
};

struct Backward : Attention {
  Tensor out, grad_out;
  RowValues lse, grad_lse;  // grad_lse.data may be null
  void *grad_q, *grad_k, *grad_v, *grad_row_bias, *grad_column_bias;
};

// x is [B, T, H, D] and the tables are [B, T, pairs].
struct Rotary {
  Launch launch;
  int64_t batch, tokens, heads, head_size, inverse;
  int64_t x_batch_stride, cos_batch_stride, sin_batch_stride;
  Tensor x;
  Tables tables;
  void* out;
};

// x is [tokens, channels], with neighbouring channels. `codes` is [tokens, width], and the rest are [tokens].
struct Rounding {
  Launch launch;
  int64_t tokens, channels, width, stride;
  double epsilon;
  const void *x, *norm_weight, *norm_bias;  // with the last two, a layer norm comes first
  uint8_t *codes, *zero_points;
  float* scales;
};

// [rows, inputs]. Either its inputs are neighbours and its rows are whole words, or it is transposed: its rows are
// neighbours. Only float32 may be transposed.
struct Matrix {
  const void* data;
  int64_t stride, is_transposed;  // `stride` is the one that is not 1
};

// x has `tokens` rows, and the weight has `outputs`.
// With `weight_scales`, they are uint8 and int8. Otherwise they have the launch's dtype, as do the bias and the result.
// With `channels`, x has that many floats in a row, and is rounded first. It then has no scales or zero points.
struct Linear {
  Launch launch;
  int64_t tokens, inputs, outputs, channels, uses_vnni, activation;
  Matrix x, weight;
  const void *bias, *residual;  // either may be null; `residual` is like `out`, and is added last
  const uint8_t* zero_points;
  const float *scales, *weight_scales;
  void* out;
};

// [B, T, H, D], with neighbouring channels.
struct Batched {
  const void* data;
  int64_t batch_stride, token_stride, head_stride;
};

// Row b sees keys from starts[b] up to lengths[b]. Either may be null, and they are checked here again.
struct Cached {
  Launch launch;
  int64_t batch, queries, heads, head_size, keys, key_heads, value_size, left, right;
  double scale, softcap;
  Batched q, k, v;
  Offsets lengths, starts;
  Batched mask;        // may be null; its channels are the keys
  int64_t mask_bytes;  // 1 for bools; floats, which are added to the scores, are float32 or of the launch's dtype
  void* out;
};

#pragma GCC visibility push(default)
extern "C" {
int64_t vitops_abi_version();
int64_t vitops_struct_bytes(int64_t index);  // of Launch, and of the calls in the order below
int64_t vitops_widest_isa();                 // this processor runs it and every one before it
int64_t vitops_fastest_isa();                // not always the widest
int64_t vitops_has_amx(int64_t dtype);       // Intel's matrix unit, which PyTorch uses and we do not
int64_t vitops_has_vnni(int64_t isa);        // a dot product of bytes, on vectors of that width
int64_t vitops_forward(const Forward* call);
int64_t vitops_backward(const Backward* call);
int64_t vitops_rotary(const Rotary* call);
int64_t vitops_round(const Rounding* call);
int64_t vitops_linear(const Linear* call);
int64_t vitops_cached(const Cached* call);
// Runs `rounds` rounds of independent multiply-adds in registers. Returns the floating-point operations done.
int64_t vitops_spin(const Launch* launch, int64_t rounds);
}
#pragma GCC visibility pop

}  // namespace vitops
