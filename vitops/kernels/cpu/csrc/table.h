// Gathers the kernels of the instruction set that includes this.
#pragma once

#include "backward.h"
#include "forward.h"
#include "linear.h"
#include "rotary.h"
#include "rounding.h"

namespace vitops {
namespace {

template <class T, class Format = Float32Words>
constexpr Kernels kernels_for() {
  using Precision = std::conditional_t<sizeof(T) == sizeof(float), SinglePrecision, HalfPrecision>;
  using Forwards = ForwardPass<T, Format, Precision>;
  using Backwards = BackwardPass<T, Format, Precision>;
  Kernels kernels = {kTile,
                     Format::kBlock,
                     {Forwards::bytes, Forwards::run},
                     {Backwards::bytes, Backwards::run},
                     rotary<T>,
                     spin<Format>,
                     {RoundingPass<T>::bytes, RoundingPass<T>::run}};
  // Register tiles are rows by vectors. 32 registers hold 24 sums. 16 hold 12, or 8 where products need some too.
  constexpr bool kIsWide = kLanes == 16;
  constexpr int kVectors = kIsWide ? 4 : 2, kRowsWithoutVnni = kIsWide ? 6 : 4;
  if constexpr (kIsWide && sizeof(T) * Format::kPerWord == sizeof(float)) {
    kernels.linear = linear_kernel<T, Format, 6, kVectors>();
  }
  if constexpr (kLanes > 4) kernels.int8_linear = linear_kernel<T, ByteWords<false>, kRowsWithoutVnni, kVectors>();
  if constexpr (kBuildsVnni) kernels.vnni_linear = linear_kernel<T, ByteWords<true>, 6, kVectors>();
  return kernels;
}

}  // namespace
}  // namespace vitops
