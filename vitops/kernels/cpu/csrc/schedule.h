// Shares work among threads, with no lock and no list of tasks.
//
// All work lies end to end on a line that is measured in cost. A thread claims the next stretch of the line with one
// atomic step and runs the items that start in it. Stretches shrink toward the end, so threads finish together.
#pragma once

#include <atomic>

#include "buffer.h"

namespace vitops {
namespace {

// Items of equal cost, such as one segment's tiles. The unit of cost is about one multiply-add.
struct Group {
  int64_t items;
  double item_cost;
};

// About 20 microseconds: less than this is not worth waking a thread for.
constexpr double kLeastStretch = 1 << 20;

class Schedule {
 public:
  // `describe(index)` gives each of `groups`.
  template <class Describe>
  Schedule(const Launch& launch, int64_t groups, Describe describe)
      : launch_(launch), groups_(groups), starts_(groups + 1), items_(groups) {
    if (failed()) return;
    starts_[0] = 0;
    for (int64_t index = 0; index < groups; ++index) {
      const Group group = describe(index);
      items_[index] = group.items;
      starts_[index + 1] = starts_[index] + group.items * group.item_cost;
    }
    total_ = starts_[groups];
  }

  // Calls `body(each_group, scratch)` for each stretch. `each_group(visit)` calls `visit(group, items)` for the
  // stretch's items. Each thread has scratch memory of its own.
  template <class Body>
  Status run(int64_t scratch_bytes, Body body) {
    if (failed()) return kOutOfMemory;
    std::atomic<bool> out_of_memory{false};
    auto work = [&] {
      Stretch stretch;
      if (!claim(stretch)) return;
      const Buffer<char> scratch(scratch_bytes);
      if (scratch.failed()) return out_of_memory.store(true);
      int64_t group = 0;
      auto each_group = [&](auto visit) {
        for (group = group_at(stretch.begin, group); group < groups_; ++group) {
          const Range items = {items_before(stretch.begin, group), items_before(stretch.end, group)};
          if (size(items) > 0) visit(group, items);
          if (starts_[group + 1] > stretch.end) break;
        }
      };
      do {
        body(each_group, scratch.data());
      } while (claim(stretch));
    };
    if (is_shared()) {
      // Always the whole team: OpenMP ends the threads that a smaller one leaves out.
      launch_.parallel([](void* task) { (*static_cast<decltype(work)*>(task))(); }, &work, launch_.threads, 0);
    } else {
      work();
    }
    return out_of_memory ? kOutOfMemory : kOk;
  }

 private:
  struct Stretch {
    double begin, end;
  };

  bool failed() const { return starts_.failed() || items_.failed(); }
  bool is_shared() const { return launch_.threads > 1 && total_ >= 2 * kLeastStretch; }

  bool claim(Stretch& stretch) {
    stretch.begin = claimed_.load();
    do {
      if (stretch.begin >= total_) return false;
      // Half a fair share of what is left, because costs are estimates and cores differ. The least stretch keeps
      // pieces long enough to pay for their packing.
      const double share = (total_ - stretch.begin) / (2 * launch_.threads), shortest = total_ / (32 * launch_.threads);
      const double length = share > shortest ? share : shortest;
      stretch.end = is_shared() ? stretch.begin + (length > kLeastStretch ? length : kLeastStretch) : total_;
    } while (!claimed_.compare_exchange_weak(stretch.begin, stretch.end));
    return true;
  }

  // The first group from `low` on that ends at or after `position`.
  int64_t group_at(double position, int64_t low) const {
    for (int64_t high = groups_; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (starts_[middle + 1] < position)
        low = middle + 1;
      else
        high = middle;
    }
    return low;
  }

  // Neighbouring stretches ask this of the same position, so rounding neither drops an item nor repeats one.
  int64_t items_before(double position, int64_t group) const {
    const double begin = starts_[group], end = starts_[group + 1];
    if (position <= begin) return 0;
    if (position >= end) return items_[group];
    return least(int64_t((position - begin) / (end - begin) * items_[group] + 0.5), items_[group]);
  }

  const Launch& launch_;
  int64_t groups_;
  Buffer<double> starts_;
  Buffer<int64_t> items_;
  double total_ = 0;
  std::atomic<double> claimed_{0};
};

}  // namespace
}  // namespace vitops
