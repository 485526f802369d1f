// A linear layer for a few tokens, as in a decoding step, in floats or in int8.
#pragma once

#include "activation.h"
#include "dots.h"

namespace vitops {
namespace {

// `T` is the type of the bias and of the result.
template <class T, class Dot>
class FewTokensPass {
 public:
  static int64_t most_tokens(const Linear&) { return kFewTokens; }
  static int64_t bytes(const Linear& call, int64_t) { return FewTokensPass(call, nullptr).arena_.bytes(); }

  static void run(const Linear& call, Range, Range outputs, char* scratch) {
    const FewTokensPass pass(call, scratch);
    pass.pack();
    const int64_t stride = call.weight.stride;
    for (int64_t first = outputs.begin; first < outputs.end; first += kOutputs) {
      const int64_t count = least(kOutputs, outputs.end - first);
      pass.rows_.meet(static_cast<const Item*>(call.weight.data) + first * stride, stride, count, pass.sums_, kStride);
      each_vector(count, [&](int64_t at, auto lanes) VITOPS_LAMBDA { pass.write(first + at, pass.sums_ + at, lanes); });
    }
  }

 private:
  using Item = typename Dot::Item;
  static constexpr int64_t kOutputs = 1536, kStride = row_stride(kOutputs);
  static constexpr bool kIsBytes = sizeof(Item) == 1;
  // VNNI takes the codes as they are. A last row of ones sums the weights, by which each zero point is multiplied.
  static constexpr bool kHasOnes = kIsBytes && !std::is_same_v<Dot, ShortDot>;

  FewTokensPass(const Linear& call, char* scratch)
      : call_(call),
        arena_(scratch),
        rows_(arena_, call.tokens + kHasOnes, call.inputs),
        ones_(arena_.take<Item>(kHasOnes ? call.inputs : 0)),
        sums_(arena_.take((call.tokens + kHasOnes) * kStride)) {}

  void pack() const {
    for (int64_t token = 0; token < call_.tokens; ++token) {
      const Item zero = kIsBytes && !kHasOnes ? Item(call_.zero_points[token]) : Item{};
      rows_.set(token, static_cast<const Item*>(call_.x.data) + token * call_.x.stride, zero);
    }
    if constexpr (kHasOnes) rows_.set(call_.tokens, static_cast<Item*>(memset(ones_, 1, call_.inputs)));
  }

  template <class Lanes>
  VITOPS_INLINE void write(int64_t first, const float* sums, Lanes lanes) const {
    const Vec bias = call_.bias ? load(static_cast<const T*>(call_.bias) + first, lanes) : Vec{};
    const Vec scales = kIsBytes ? load(call_.weight_scales + first, lanes) : Vec{};
    const Bits totals = kHasOnes ? (Bits)load(sums + call_.tokens * kStride) : Bits{};
    for (int64_t token = 0; token < call_.tokens; ++token) {
      Vec x[1] = {load(sums + token * kStride)};
      if constexpr (kIsBytes) {
        const Bits exact = (Bits)x[0] - totals * uint32_t(call_.zero_points[token]);
        x[0] = __builtin_convertvector((Ints)exact, Vec) * call_.scales[token] * scales;
      }
      x[0] += bias;
      activate(x, call_.activation);
      const int64_t at = token * call_.outputs + first;
      if (call_.residual) x[0] += load(static_cast<const T*>(call_.residual) + at, lanes);
      store(static_cast<T*>(call_.out) + at, x[0], lanes);
    }
  }

  const Linear& call_;
  Arena arena_;
  FewRows<Dot> rows_;
  Item* ones_;
  float* sums_;
};

template <class T, class Dot>
constexpr LinearKernel few_tokens_kernel() {
  using Pass = FewTokensPass<T, Dot>;
  return {kFewTokens, kLanes, Pass::most_tokens, Pass::bytes, Pass::run};
}

}  // namespace
}  // namespace vitops
