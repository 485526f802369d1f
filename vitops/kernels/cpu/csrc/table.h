// Gathers the kernels of the instruction set that includes this.
#pragma once

#include "backward.h"
#include "forward.h"
#include "rotary.h"

namespace vitops {
namespace {

template <class T, class Format = Float32Words>
constexpr Kernels kernels_for() {
  using Precision = std::conditional_t<sizeof(T) == sizeof(float), SinglePrecision, HalfPrecision>;
  using Forwards = ForwardPass<T, Format, Precision>;
  using Backwards = BackwardPass<T, Format, Precision>;
  return {kTile,     Format::kBlock, {Forwards::bytes, Forwards::run}, {Backwards::bytes, Backwards::run},
          rotary<T>, spin<Format>};
}

}  // namespace
}  // namespace vitops
