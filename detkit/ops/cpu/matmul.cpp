// A matrix product that adds a bias and a residual and applies ReLU as it writes its result.
// Linear layers and 1x1 convolutions run on it, with both of their gradients.
#include "microkernel.h"
#include "transpose.h"

namespace detkit {

struct MatmulArgs {
  const float* left;      // [rows, depth], or transposed [depth, rows]
  const float* right;     // [depth, columns], or transposed [columns, depth]
  const float* bias;      // [columns], or null
  const float* residual;  // [rows, columns], or null
  float* output;          // [rows, columns]
  int64_t rows, depth, columns;  // none is 0
  int64_t left_transposed, right_transposed, relu, is_double, threads;
};

namespace {

// The depth is summed in runs of one length, so the sum has one order for any number of threads.
constexpr int64_t kRun = 256;
constexpr int64_t kRunStride = kRun + 16;  // or the rows would compete for one set of the cache
constexpr int64_t kBlockRows = 144, kBlockColumns = 256;  // together they stay in the core's cache
constexpr int64_t kPackedValues = 1 << 20;  // of the right operand at a time, if its width allows
constexpr float kNoBias[kPanel]{};

thread_local Buffer<float> packed_left, packed_right;

class Matmul {
 public:
  explicit Matmul(const MatmulArgs& args) : args_(args), panels_(ceil_div(args.columns, kPanel)) {}

  void run() {
    const int64_t run_size = kRun * panels_ * kPanel, total = ceil_div(args_.depth, kRun);
    const int64_t step = std::clamp<int64_t>(kPackedValues / run_size, 1, total);
    float* const right = packed_right.reserve(step * run_size);
    // With few blocks of rows, the threads share the columns as well.
    const int64_t blocks = ceil_div(args_.rows, kBlockRows);
    const int64_t block = ceil_div(ceil_div(args_.rows, blocks), kRows) * kRows;
    const int64_t slice = ceil_div(panels_, ceil_div(4 * args_.threads, blocks));
    const int64_t slices = ceil_div(panels_, slice);
    for (int64_t first = 0; first < total; first += step) {
      const int64_t runs = std::min(step, total - first), groups = ceil_div(panels_, 8);
      parallel_for(runs * groups, args_.threads, [&](int64_t task, NoScratch&) {
        const int64_t run = task / groups, panel = task % groups * 8;
        pack_right((first + run) * kRun, panel, std::min(panel + 8, panels_), right + run * run_size);
      });
      parallel_for(ceil_div(args_.rows, block) * slices, args_.threads, [&](int64_t task, NoScratch&) {
        const int64_t top = task / slices * block, panel = task % slices * slice;
        for (int64_t run = 0; run < runs; ++run) {
          run_block({top, std::min(block, args_.rows - top), (first + run) * kRun}, panel,
                    std::min(panel + slice, panels_), right + run * run_size);
        }
      });
    }
  }

 private:
  struct Block {
    int64_t top, rows, start;  // `start` is that of a run of the depth
  };

  int64_t length(int64_t start) const { return std::min(kRun, args_.depth - start); }

  // Writes a run of the right operand as [panels, length, kPanel], padded with zeros.
  void pack_right(int64_t start, int64_t first, int64_t last, float* packed) const {
    const int64_t depth = length(start);
    for (int64_t panel = first; panel < last; ++panel) {
      const int64_t column = panel * kPanel, width = std::min<int64_t>(kPanel, args_.columns - column);
      float* to = packed + column * depth;
      if (width < kPanel) std::fill_n(to, depth * kPanel, 0.f);
      if (args_.right_transposed) {
        transpose(args_.right + column * args_.depth + start, args_.depth, to, kPanel, width, depth);
      }
    }
    for (int64_t at = 0; at < depth && !args_.right_transposed; ++at) {
      const float* from = args_.right + (start + at) * args_.columns;
      for (int64_t column = first * kPanel; column < last * kPanel; column += kPanel) {
        copy<kPanel>(from + column, args_.columns - column, packed + column * depth + at * kPanel);
      }
    }
  }

  template <int Width>
  static void copy(const float* from, int64_t available, float* to) {
    if (available >= Width) std::memcpy(to, from, Width * sizeof(float));
    else std::copy_n(from, available, to);
  }

  // Writes tiles of kRows rows, kRows * kRunStride apart, each in the operand's own order.
  const float* pack_left(const Block& block) const {
    float* packed = packed_left.reserve(kBlockRows * kRunStride);
    const int64_t depth = length(block.start);
    if (const int64_t ragged = block.rows % kRows) {
      std::fill_n(packed + (block.rows - ragged) * kRunStride, kRows * kRunStride, 0.f);
    }
    for (int64_t at = 0; at < depth && args_.left_transposed; ++at) {
      const float* from = args_.left + (block.start + at) * args_.rows + block.top;
      for (int64_t row = 0; row < block.rows; row += kRows) {
        copy<kRows>(from + row, block.rows - row, packed + row * kRunStride + at * kRows);
      }
    }
    for (int64_t row = 0; row < block.rows && !args_.left_transposed; ++row) {
      std::copy_n(args_.left + (block.top + row) * args_.depth + block.start, depth,
                  packed + row * kRunStride);
    }
    return packed;
  }

  void run_block(const Block& block, int64_t first, int64_t last, const float* right) const {
    const float* left = pack_left(block);
    const int64_t depth = length(block.start), group = kBlockColumns / kPanel;
    for (int64_t start = first; start < last; start += group) {
      for (int64_t row = 0; row < block.rows; row += kRows) {
        const Block tile{block.top + row, std::min<int64_t>(kRows, block.rows - row), block.start};
        const float* own = left + row * kRunStride;
        for (int64_t panel = start; panel < std::min(start + group, last); ++panel) {
          const float* columns = right + panel * kPanel * depth;
          if (args_.left_transposed) run_tile(Left<1, kRows>{own, 1, depth, 0}, columns, tile, panel);
          else run_tile(Left<kRunStride, 1>{own, 1, depth, 0}, columns, tile, panel);
        }
      }
    }
  }

  template <class Operand>
  void run_tile(Operand left, const float* right, const Block& tile, int64_t panel) const {
    const int64_t stride = args_.columns, column = panel * kPanel, corner = tile.top * stride + column;
    const int64_t width = std::min<int64_t>(kPanel, stride - column);
    float* output = args_.output + corner;
    // What the product is added to: the earlier runs' sum, or else the residual.
    const float* earlier = tile.start ? output : args_.residual ? args_.residual + corner : nullptr;
    const bool has_relu = args_.relu && tile.start + kRun >= args_.depth;
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t at = 0; at < width; at += 16) {
        __builtin_prefetch(output + row * stride + at, 1);
        if (earlier) __builtin_prefetch(earlier + row * stride + at);
      }
    }
    // Not a local copy: that would stay in registers, and push two of AVX2's sums out of them.
    const float* bias = args_.bias && !tile.start ? args_.bias + column : kNoBias;
    NoFetch none[2];
    if (tile.rows == kRows && width == kPanel) {
      return multiply_rows<kRows>(left, right, none, [&](int row, Vec low, Vec high) {
        const int64_t at = row * stride;
        low += load(bias), high += load(bias + kWidth);
        if (earlier) low += load(earlier + at), high += load(earlier + at + kWidth);
        if (has_relu) low = relu(low), high = relu(high);
        store(output + at, low), store(output + at + kWidth, high);
      });
    }
    float sums[kRows][kPanel];
    multiply_rows<kRows>(left, right, none, [&](int row, Vec low, Vec high) {
      store(sums[row], low), store(sums[row] + kWidth, high);
    });
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t at = 0; at < width; ++at) {
        const float value = sums[row][at] + bias[at] + (earlier ? earlier[row * stride + at] : -0.f);
        output[row * stride + at] = has_relu && value < 0 ? 0 : value;
      }
    }
  }

  const MatmulArgs& args_;
  const int64_t panels_;
};

}  // namespace

DETKIT_EXPORT int detkit_matmul(const MatmulArgs* args) {
  return dispatch(false, [&](auto) {
    prefer_huge_pages(args->output, args->rows * args->columns * sizeof(float));
    Matmul(*args).run();
  });
}

}  // namespace detkit
