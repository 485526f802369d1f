// Runs the library's calls for remote.py, in a process that may be under an emulator. All numbers are int64.
//
// In:  entry point; block count; each block's size and bytes, the call's struct first; pointer count; each pointer's
//      field in the struct, block and offset.
// Out: status; each block's bytes.
#include <cstdio>
#include <cstring>
#include <vector>

#include "abi.h"

static int64_t read_number() {
  int64_t number;
  return fread(&number, sizeof number, 1, stdin) == 1 ? number : -1;
}

static int64_t run(int64_t entry, const void* call) {
  using namespace vitops;
  if (entry == 0) return vitops_forward(static_cast<const Forward*>(call));
  if (entry == 1) return vitops_backward(static_cast<const Backward*>(call));
  if (entry == 2) return vitops_rotary(static_cast<const Rotary*>(call));
  if (entry == 4) return vitops_cached(static_cast<const Cached*>(call));
  return vitops_round(static_cast<const Rounding*>(call));
}

int main() {
  for (int64_t entry; (entry = read_number()) >= 0;) {
    std::vector<std::vector<char>> blocks(read_number());
    for (auto& block : blocks) {
      block.resize(read_number());
      if (fread(block.data(), 1, block.size(), stdin) != block.size()) return 1;
    }
    for (int64_t pointers = read_number(); pointers > 0; --pointers) {
      const int64_t field = read_number(), block = read_number(), offset = read_number();
      const char* pointer = blocks[block].data() + offset;
      memcpy(blocks[0].data() + field * sizeof pointer, &pointer, sizeof pointer);
    }
    const int64_t status = run(entry, blocks[0].data());
    fwrite(&status, sizeof status, 1, stdout);
    for (const auto& block : blocks) fwrite(block.data(), 1, block.size(), stdout);
    fflush(stdout);
  }
}
