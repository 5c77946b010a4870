// 3x3 convolutions of stride 1 and padding 1, channels last, with both of their gradients.
// A detector's gradient is zero away from its samples, so the gradients pass over empty tiles.
#include "transpose.h"
#include "winograd.h"

namespace detkit {

struct ConvArgs {
  float* input;       // [images, height, width, inputs]
  float* weight;      // [outputs, 3, 3, inputs]
  float* output;      // [images, height, width, outputs]
  const float* bias;  // [outputs], or null
  const float* residual;  // like the output, or null
  int64_t images, height, width, inputs, outputs;  // channels are multiples of kPanel
  int64_t wanted;  // 0: the output. From its gradient there, 1: the input's, 2: the weight's.
  int64_t relu, is_double, threads;
};

namespace {

constexpr int64_t kGroup = 64;           // output channels that share a pass over the patches
constexpr int64_t kBlockTiles = 48;      // tiles that share a pass over the filters
constexpr int64_t kFewTiles = 144;       // up to here, filters are transformed as they are needed
constexpr int64_t kGradientTiles = 192;  // tiles summed at once into the weight's gradient
constexpr int64_t kGradientRows = 48;

struct Tile {
  int64_t image, top, left;
};

class Map {
 public:
  Map(const ConvArgs& args, float* data, int64_t depth)
      : channels(depth), args_(args), data_(data), zeros_(depth) {}

  // Null outside the image.
  float* pixel(const Tile& tile, int64_t down, int64_t across) const {
    const int64_t y = tile.top + down, x = tile.left + across;
    if (y < 0 || y >= args_.height || x < 0 || x >= args_.width) return nullptr;
    return data_ + ((tile.image * args_.height + y) * args_.width + x) * channels;
  }

  // Transforms a tile with its margin into one of `rows` rows, stored in panels of `Width`.
  template <class Matrix, bool Transposed, int Margin, int Width = kPanel>
  void transform(const Tile& tile, const Planes& planes, int64_t rows, int64_t row) const {
    constexpr int side = kTile + 2 * Margin;
    const float* pixels[side][side];
    for (int i = 0; i < side; ++i) {
      for (int j = 0; j < side; ++j) {
        const float* found = pixel(tile, i - Margin, j - Margin);
        pixels[i][j] = found ? found : zeros_.data();
      }
    }
    for (int64_t at = 0; at < channels; at += kWidth) {
      sandwich<Matrix, Transposed>([&](int i, int j) { return load(pixels[i][j] + at); },
                                   planes.writer(in_panels<Width>(rows, row, at)));
    }
  }

  void transform_patch(const Tile& tile, const Planes& planes, int64_t rows, int64_t row) const {
    transform<PatchMatrix, false, 1>(tile, planes, rows, row);
  }

  std::vector<Tile> tiles() const {
    std::vector<Tile> all;
    for (int64_t image = 0; image < args_.images; ++image) {
      for (int64_t top = 0; top < args_.height; top += kTile) {
        for (int64_t left = 0; left < args_.width; left += kTile) all.push_back({image, top, left});
      }
    }
    return all;
  }

  // The tiles that hold anything but zeros, within `margin` pixels, and then the others.
  std::pair<std::vector<Tile>, std::vector<Tile>> split_tiles(int margin) const {
    const std::vector<Tile> all = tiles();
    const int64_t count = all.size();
    std::vector<char> used(count);
    parallel_for(ceil_div(count, kBlockTiles), args_.threads, [&](int64_t task, NoScratch&) {
      for (int64_t at = task * kBlockTiles; at < std::min(count, (task + 1) * kBlockTiles); ++at) {
        used[at] = !is_empty(all[at], margin);
      }
    });
    std::pair<std::vector<Tile>, std::vector<Tile>> parts;
    for (int64_t at = 0; at < count; ++at) (used[at] ? parts.first : parts.second).push_back(all[at]);
    return parts;
  }

  const int64_t channels;

 private:
  bool is_empty(const Tile& tile, int margin) const {
    for (int i = -margin; i < kTile + margin; ++i) {
      for (int j = -margin; j < kTile + margin; ++j) {
        const float* values = pixel(tile, i, j);
        if (values && std::memcmp(values, zeros_.data(), channels * sizeof(float))) return false;
      }
    }
    return true;
  }

  const ConvArgs& args_;
  float* data_;
  const std::vector<float> zeros_;
};

// Kept from call to call: fresh memory costs a page fault for every 4 kB.
struct Workspace {
  Planes patches, filters, products, shared_patches, shared_panels;
  std::vector<float> staged;
};
thread_local Workspace workspace;

// The input's gradient is a convolution too: of the output's, with the filters turned over.
class Convolution {
 public:
  explicit Convolution(const ConvArgs& args)
      : args_(args), backward_(args.wanted == 1),
        from_(args, backward_ ? args.output : args.input, backward_ ? args.outputs : args.inputs),
        to_(args, backward_ ? args.input : args.output, backward_ ? args.inputs : args.outputs) {}

  void run() {
    const int64_t pixels = args_.images * args_.height * args_.width;
    prefer_huge_pages(backward_ ? args_.input : args_.output, pixels * to_.channels * sizeof(float));
    const std::vector<Tile> tiles = backward_ ? used_tiles() : from_.tiles();
    const int64_t count = tiles.size(), panels = to_.channels / kPanel;
    if (count == 0) return;
    const bool is_few = count <= kFewTiles;
    Planes& filters = workspace.shared_panels;
    if (!is_few) {
      filters.reshape(from_.channels * to_.channels);
      parallel_for(panels, args_.threads, [&](int64_t panel, NoScratch&) {
        transform_filters(panel * kPanel, filters, panel * kPanel * from_.channels);
      });
    }
    // With fewer blocks than threads, the output channels are shared out as well.
    const int64_t block = is_few ? count : kBlockTiles, blocks = ceil_div(count, block);
    const int64_t slice = ceil_div(panels, ceil_div(args_.threads, blocks)) * kPanel;
    const int64_t slices = ceil_div(to_.channels, slice);
    parallel_for(blocks * slices, args_.threads, [&](int64_t task, NoScratch&) {
      const int64_t first = task / slices * block, channel = task % slices * slice;
      run_block(&tiles[first], std::min(block, count - first), channel,
                std::min(channel + slice, to_.channels), is_few ? nullptr : &filters);
    });
  }

 private:
  std::vector<Tile> used_tiles() const {
    const auto parts = from_.split_tiles(1);
    for (const Tile& tile : parts.second) {
      for (int at = 0; at < kTile * kTile; ++at) {
        if (float* out = to_.pixel(tile, at / kTile, at % kTile)) std::fill_n(out, to_.channels, 0.f);
      }
    }
    return parts.first;
  }

  // Writes the panel [from.channels, kPanel] that starts at the output channel `first`.
  void transform_filters(int64_t first, const Planes& planes, int64_t offset) const {
    const int64_t inputs = args_.inputs;
    const float* taps = args_.weight + 8 * inputs + first;
    int64_t tap_stride = -inputs, channel_stride = 9 * inputs;
    if (!backward_) {
      workspace.staged.resize(9 * inputs * kPanel);
      transpose(args_.weight + first * 9 * inputs, 9 * inputs, workspace.staged.data(), kPanel,
                kPanel, 9 * inputs);
      taps = workspace.staged.data(), tap_stride = inputs * kPanel, channel_stride = kPanel;
    }
    for (int64_t at = 0; at < from_.channels * kPanel; at += kWidth) {
      const float* own = taps + at / kPanel * channel_stride + at % kPanel;
      sandwich<FilterMatrix>([&](int i, int j) { return load(own + (3 * i + j) * tap_stride); },
                             planes.writer(offset + at));
    }
  }

  void run_block(const Tile* tiles, int64_t count, int64_t first, int64_t last,
                 const Planes* shared) const {
    Workspace& own = workspace;
    const int64_t depth = from_.channels, group = shared ? kGroup : kPanel;
    own.patches.reshape(count * depth);
    own.products.reshape(count * group);
    if (!shared) own.filters.reshape(depth * kPanel);
    for (int64_t row = 0; row < count; ++row) {
      from_.transform_patch(tiles[row], own.patches, count, row);
    }

    for (int64_t start = first; start < last; start += group) {
      const int64_t width = std::min(group, last - start);
      if (!shared) transform_filters(start, own.filters, 0);
      const auto panels = [&](int plane) {
        return shared ? (*shared)[plane] + start * depth : own.filters[plane];
      };
      for (int plane = 0; plane < kPlanes; ++plane) {
        const int following = (plane + 1) % kPlanes;
        const int64_t turns = turns_of(count, depth) * (width / kPanel);
        Ahead next[] = {{own.patches[following], count * depth, turns},
                        {panels(following), width * depth, turns}};
        const Left<kPanel, 1> left{own.patches[plane], depth / kPanel, kPanel, count * kPanel};
        for (int64_t at = 0; at < width; at += kPanel) {
          multiply(left, count, panels(plane) + at * depth, own.products[plane] + at * count, next);
        }
      }
      for (int64_t row = 0; row < count; ++row) write_tile(tiles[row], row, count, start, width);
    }
  }

  void write_tile(const Tile& tile, int64_t row, int64_t count, int64_t start, int64_t width) const {
    float* pixels[kTile][kTile];
    for (int at = 0; at < kTile * kTile; ++at) {
      pixels[at / kTile][at % kTile] = to_.pixel(tile, at / kTile, at % kTile);
    }
    const Planes& products = workspace.products;
    for (int64_t at = 0; at < width; at += kWidth) {
      const Vec bias = args_.bias ? load(args_.bias + start + at) : Vec{};
      sandwich<TileMatrix>(products.reader(in_panels(count, row, at)), [&](int i, int j, Vec value) {
        if (!pixels[i][j]) return;
        float* to = pixels[i][j] + start + at;
        value += bias;
        if (args_.residual) value += load(args_.residual + (to - args_.output));
        store(to, args_.relu ? relu(value) : value);
      });
    }
  }

  const ConvArgs& args_;
  const bool backward_;
  const Map from_, to_;
};

// Each task owns a block of the weight, so the sum has one order for any number of threads.
void add_weight_block(const ConvArgs& args, const Planes& gradients, const Planes& patches,
                      int64_t count, int64_t output, int64_t input) {
  const int64_t rows = std::min(kGradientRows, args.outputs - output);
  const int64_t width = std::min(kGroup, args.inputs - input);
  Planes& sums = workspace.products;
  sums.reshape(rows * width);
  for (int plane = 0; plane < kPlanes; ++plane) {
    const int following = (plane + 1) % kPlanes;
    const int64_t turns = turns_of(rows, count) * (width / kPanel);
    Ahead next[] = {{patches[following] + input * count, width * count, turns},
                    {gradients[following] + output * count, kGradientRows * count, turns}};
    const Left<1, kGradientRows> left{gradients[plane] + output * count, 1, count, 0};
    for (int64_t at = 0; at < width; at += kPanel) {
      multiply(left, rows, patches[plane] + (input + at) * count, sums[plane] + at * rows, next);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; at < width; at += kWidth) {
      float* taps = args.weight + (output + row) * 9 * args.inputs + input + at;
      const int64_t offset = in_panels(rows, row, at);
      sandwich<FilterMatrix, true>(sums.reader(offset), [&](int i, int j, Vec value) {
        float* tap = taps + (3 * i + j) * args.inputs;
        store(tap, load(tap) + value);
      });
    }
  }
}

void weight_gradient(const ConvArgs& args) {
  const Map input(args, args.input, args.inputs), output(args, args.output, args.outputs);
  const std::vector<Tile> tiles = output.split_tiles(0).first;
  std::fill_n(args.weight, args.outputs * 9 * args.inputs, 0.f);
  Planes &gradients = workspace.shared_patches, &patches = workspace.shared_panels;
  const int64_t total = tiles.size(), groups = ceil_div(args.inputs, kGroup);
  for (int64_t first = 0; first < total; first += kGradientTiles) {
    const int64_t count = std::min(kGradientTiles, total - first);
    gradients.reshape(count * ceil_div(args.outputs, kGradientRows) * kGradientRows);
    patches.reshape(count * args.inputs);
    parallel_for(ceil_div(count, 8), args.threads, [&](int64_t task, NoScratch&) {
      for (int64_t row = 8 * task; row < std::min(count, 8 * task + 8); ++row) {
        const Tile& tile = tiles[first + row];
        output.transform<TileMatrix, true, 0, kGradientRows>(tile, gradients, count, row);
        input.transform_patch(tile, patches, count, row);
      }
    });
    const int64_t blocks = ceil_div(args.outputs, kGradientRows) * groups;
    parallel_for(blocks, args.threads, [&](int64_t task, NoScratch&) {
      add_weight_block(args, gradients, patches, count,
                       task / groups * kGradientRows, task % groups * kGroup);
    });
  }
}

}  // namespace

DETKIT_EXPORT int detkit_conv3x3(const ConvArgs* args) {
  return dispatch(false, [&](auto) {
    args->wanted == 2 ? weight_gradient(*args) : Convolution(*args).run();
  });
}

}  // namespace detkit
