// What every kernel needs: the C boundary and threads. Nothing here knows of PyTorch or Python.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <thread>
#include <vector>

#ifdef _WIN32
#define DETKIT_EXPORT extern "C" __declspec(dllexport)
#else
#include <dlfcn.h>
#define DETKIT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace detkit {

using std::int64_t;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// For a large output that is about to be written in full. Fresh memory costs a page fault for each
// 4 KB, which takes longer than the kernels do; a huge page costs one for 2 MB.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto first = (address + kPage - 1) / kPage * kPage, end = (address + bytes) / kPage * kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Unset values that start on a cache line, so that no vector load straddles two.
template <class T>
class Buffer {
 public:
  // What the buffer held may be lost.
  T* reserve(size_t size) {
    if (size > size_) {
      data_.reset(static_cast<T*>(::operator new(size * sizeof(T), kLine)));
      size_ = size;
      prefer_huge_pages(data_.get(), size * sizeof(T));
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t kLine{64};

  struct Free {
    void operator()(T* data) const { ::operator delete(data, kLine); }
  };

  std::unique_ptr<T, Free> data_;
  size_t size_ = 0;
};

// Calls kernel(float{}) or kernel(double{}). Returns 1 if memory or threads ran out, else 0.
template <class Kernel>
int dispatch(int64_t is_double, Kernel kernel) {
  try {
    is_double ? kernel(double{}) : kernel(float{});
    return 0;
  } catch (...) {
    return 1;
  }
}

// Runs `body` once on each of up to `threads` threads.
//
// PyTorch's OpenMP workers spin for a while after each of its operators and would compete with
// threads of our own. So we borrow them if the process has them, without linking to OpenMP.
inline void run_on_threads(void (*body)(void*), void* state, int64_t threads) {
  if (threads <= 1) return body(state);
#ifndef _WIN32
  using Team = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto team = reinterpret_cast<Team>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (team) return team(body, state, static_cast<unsigned>(threads), 0);
#endif
  std::vector<std::thread> workers;
  try {
    while (static_cast<int64_t>(workers.size()) < threads - 1) workers.emplace_back(body, state);
  } catch (...) {
    // Fewer threads share the same tasks.
  }
  body(state);
  for (auto& worker : workers) worker.join();
}

struct NoScratch {};

// Calls task(index, scratch) for each index below `count`. Each thread owns one Scratch.
template <class Scratch = NoScratch, class Task>
void parallel_for(int64_t count, int64_t threads, Task task) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  auto work = [&] {
    try {
      Scratch scratch;
      for (int64_t index = next++; index < count; index = next++) task(index, scratch);
    } catch (...) {
      failed = true;
    }
  };
  // The team keeps its full size: OpenMP would end and restart workers if the size changed.
  run_on_threads([](void* state) { (*static_cast<decltype(work)*>(state))(); }, &work,
                 count > 1 ? threads : 1);
  if (failed) throw std::bad_alloc();
}

}  // namespace detkit
