// A stand-in for the CUDA driver's library, which runs kernels on the CPU.
//
// Each thread of a block is a fiber that runs until it must wait. Blocks, warps and lanes take
// their turns in a shuffled order, and a warp runs as far ahead of the others as barriers allow, so
// a missing barrier gives a wrong answer. A barrier or a warp operation that some threads miss
// ends the process. This file is built without the sanitizers; the kernels are built with them.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "device.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kMaxThreads = 256;  // the kernels' launch bound
constexpr std::size_t kStackBytes = 256 << 10;

enum class State { kAtWarpOperation, kAtBarrier, kDone };

struct Fiber {
  void* resume_point[5];
  bool started;
  Dim3 index;
  State state;
  int line;
  std::uint64_t value;
};

Fiber fibers[kMaxThreads], *current;
void* scheduler_point[5];
std::uint64_t exchanged[33];
void (*kernel)(void**);
void** parameters;
std::minstd_rand rng;

[[noreturn]] void fail(const char* what, int line) {
  std::fprintf(stderr, "CUDA emulator: %s, at line %d\n", what, line);
  std::_Exit(3);
}

// The compiler's own jumps cost no system call, and the sanitizers do not intercept them.
__attribute__((noipa)) void jump(void** point) { __builtin_longjmp(point, 1); }

__attribute__((noipa)) void wait(State state, int line) {
  current->state = state, current->line = line;
  if (!__builtin_setjmp(current->resume_point)) jump(scheduler_point);
}

void fiber_main() {
  for (;; wait(State::kDone, 0)) kernel(parameters);
}

__attribute__((noipa)) void start() {
  static ucontext_t context;
  getcontext(&context);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS;
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  current->started = true;
  setcontext(&context);
}

__attribute__((noipa)) void resume(Fiber& fiber) {
  current = &fiber, threadIdx = fiber.index;
  if (!__builtin_setjmp(scheduler_point)) fiber.started ? jump(fiber.resume_point) : start();
}

void require_same_place(const Fiber* first, unsigned count) {
  for (const Fiber* fiber = first; fiber < first + count; ++fiber) {
    if (fiber->state != first->state || fiber->line != first->line) {
      fail("threads diverge at a barrier or a warp operation", std::max(fiber->line, first->line));
    }
  }
}

// Until the warp ends or reaches a barrier.
void run_warp(Fiber* lanes) {
  for (const unsigned order = rng() % 32;;) {
    for (unsigned turn = 0; turn < 32; ++turn) resume(lanes[turn ^ order]);
    require_same_place(lanes, 32);
    if (lanes->state != State::kAtWarpOperation) return;
    exchanged[32] = 0;
    for (unsigned lane = 0; lane < 32; ++lane) {
      exchanged[lane] = lanes[lane].value;
      exchanged[32] |= std::uint64_t(lanes[lane].value != 0) << lane;
    }
  }
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), rng);
  return order;
}

void run_grid(unsigned threads) {
  for (unsigned at = 0; at < threads; ++at) {
    const unsigned row = at / blockDim.x;
    fibers[at].index = {at % blockDim.x, row % blockDim.y, row / blockDim.y};
  }
  for (const unsigned block : shuffled(gridDim.x * gridDim.y * gridDim.z)) {
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    do {
      for (const unsigned warp : shuffled(threads / 32)) run_warp(fibers + 32 * warp);
      require_same_place(fibers, threads);
    } while (fibers->state != State::kDone);
  }
}

}  // namespace

void block_barrier(int line) { wait(State::kAtBarrier, line); }

const std::uint64_t* warp_exchange(unsigned mask, std::uint64_t value, int line) {
  if (mask != 0xffffffffu) fail("only whole warps are emulated", line);
  current->value = value;
  wait(State::kAtWarpOperation, line);
  return exchanged;
}

}  // namespace emulator

namespace {

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotFound = 500,
};

struct Context {};

struct Function {
  void (*entry)(void**);
  Context* context;
};

Context primary_contexts[2];  // of two GPUs
thread_local std::vector<Context*> context_stack;
bool initialized;

}  // namespace

extern "C" {

// The last launch's GPU and stream, for the tests to inspect.
void* emulator_last_stream;
int emulator_last_gpu;
int emulator_context_depth() { return context_stack.size(); }

Result cuInit(unsigned flags) { return (initialized = flags == 0) ? kSuccess : kInvalidValue; }
Result cuDriverGetVersion(int* version) { return *version = 12080, kSuccess; }

Result cuDeviceGet(int* device, int ordinal) {
  if (!initialized) return kNotInitialized;
  return ordinal == 0 || ordinal == 1 ? (*device = ordinal, kSuccess) : kInvalidDevice;
}

Result cuDevicePrimaryCtxRetain(Context** context, int device) {
  return *context = primary_contexts + device, kSuccess;
}

Result cuCtxPushCurrent(Context* context) { return context_stack.push_back(context), kSuccess; }

Result cuCtxPopCurrent(Context** context) {
  if (context_stack.empty()) return kInvalidContext;
  return *context = context_stack.back(), context_stack.pop_back(), kSuccess;
}

// The image is the path of the kernels' library.
Result cuModuleLoadData(void** module, const char* image) {
  if (context_stack.empty()) return kInvalidContext;
  return (*module = dlopen(image, RTLD_NOW)) ? kSuccess : kInvalidImage;
}

Result cuModuleGetFunction(Function** function, void* module, const char* name) {
  if (context_stack.empty()) return kInvalidContext;
  void* entry = dlsym(module, (std::string("emulate_") + name).c_str());
  if (!entry) return kNotFound;
  return *function = new Function{(void (*)(void**))entry, context_stack.back()}, kSuccess;
}

Result cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      void* stream, void** parameters, void** extra) {
  if (context_stack.empty()) return kInvalidContext;
  if (context_stack.back() != function->context) return kInvalidHandle;
  const unsigned threads = block_x * block_y * block_z;
  if (!grid_x || !grid_y || !grid_z || grid_x >> 31 || grid_y >> 16 || grid_z >> 16 || !threads ||
      threads > emulator::kMaxThreads || threads % 32 || shared_bytes || extra) {
    return kInvalidValue;
  }
  emulator_last_stream = stream, emulator_last_gpu = function->context - primary_contexts;
  gridDim = {grid_x, grid_y, grid_z}, blockDim = {block_x, block_y, block_z};
  emulator::kernel = function->entry, emulator::parameters = parameters;
  emulator::run_grid(threads);
  return kSuccess;
}

// How cuda.bindings finds the functions above.
Result cuGetProcAddress_v2(const char* name, void** address, int, std::uint64_t, int* status) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *address = dlsym(self, name);
  if (status) *status = *address == nullptr;
  return kSuccess;
}

}  // extern "C"
