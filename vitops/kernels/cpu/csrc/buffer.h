// Memory whose allocation may fail. No exception could cross the C interface or leave an OpenMP thread.
#pragma once

#include <stdlib.h>
#include <sys/mman.h>

#include "kernels.h"

namespace vitops {
namespace {

// For a result that is about to be written whole. A large one is often fresh memory, and to fault that in 4 KB at a
// time took 7% of a float32 tower's pass. NumPy gives the same advice for its arrays.
inline void ask_for_huge_pages([[maybe_unused]] void* result, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t start = reinterpret_cast<intptr_t>(result);
  const Range pages = {round_up(start, kHugePage), round_down(start + bytes, kHugePage)};
  if (bytes >= 2 * kHugePage) madvise(reinterpret_cast<void*>(pages.begin), size(pages), MADV_HUGEPAGE);
#endif
}

template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) {
    size_t bytes;
    void* memory;
    if (__builtin_mul_overflow(most(count, 1), sizeof(T), &bytes) || posix_memalign(&memory, kCacheLine, bytes)) return;
    data_ = static_cast<T*>(memory);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { free(data_); }

  bool failed() const { return data_ == nullptr; }
  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  T* data_ = nullptr;
};

}  // namespace
}  // namespace vitops
