// Memory whose allocation may fail. No exception could cross the C interface or leave an OpenMP thread.
#pragma once

#include <stdlib.h>

#include "kernels.h"

namespace vitops {
namespace {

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
