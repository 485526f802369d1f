// Gathers the kernels of the instruction set that includes this.
#pragma once

#include "backward.h"
#include "cached.h"
#include "forward.h"
#include "linear.h"
#include "linear_few.h"
#include "rotary.h"
#include "rounding.h"

namespace vitops {
namespace {

template <class T, class Format = Float32Words>
constexpr Kernels kernels_for() {
  using Precision = std::conditional_t<sizeof(T) == sizeof(float), SinglePrecision, HalfPrecision>;
  using Forwards = ForwardPass<T, Format, Precision>;
  using Backwards = BackwardPass<T, Format, Precision>;
  using Steps = CachedPass<T, Format, Precision>;
  Kernels kernels = {kTile,
                     Format::kBlock,
                     {Forwards::bytes, Forwards::run},
                     {Backwards::bytes, Backwards::run},
                     rotary<T>,
                     spin<Format>,
                     {RoundingPass<T>::bytes, RoundingPass<T>::run},
                     {Steps::bytes, Steps::run, Steps::join}};
  // Register tiles are rows by vectors. 32 registers hold 24 sums. 16 hold 12, or 8 where products need some too.
  constexpr bool kIsWide = kLanes == 16;
  constexpr int kVectors = kIsWide ? 4 : 2, kRowsWithoutVnni = kIsWide ? 6 : 4;
  if constexpr (kIsWide && sizeof(T) * Format::kPerWord == sizeof(float)) {
    kernels.linear.floats = linear_kernel<T, Format, 6, kVectors>();
  }
  if constexpr (kLanes > 4) {
    kernels.linear.int8 = linear_kernel<T, ByteWords<false>, kRowsWithoutVnni, kVectors>();
    kernels.few_tokens.floats = few_tokens_kernel<T, DotFor<T, Format>>();
    kernels.few_tokens.int8 = few_tokens_kernel<T, ShortDot>();
  }
  if constexpr (kBuildsVnni) {
    kernels.linear.vnni = linear_kernel<T, ByteWords<true>, 6, kVectors>();
    kernels.few_tokens.vnni = few_tokens_kernel<T, WordDot<uint8_t, ByteWords<true>>>();
  }
  return kernels;
}

}  // namespace
}  // namespace vitops
