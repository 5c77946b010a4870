// Shared by both C++ examples: argument parsing, image reading, mask pasting and printing.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Arguments {
  std::filesystem::path model, image, mask_folder;
  float threshold = 0.5f;
};

inline Arguments parse_arguments(int count, char** words) {
  if (count < 3 || count > 5) {
    throw std::runtime_error("usage: detect MODEL IMAGE.ppm [THRESHOLD] [MASK_FOLDER]");
  }
  Arguments arguments{words[1], words[2], count > 4 ? words[4] : ""};
  if (count > 3) arguments.threshold = std::stof(words[3]);
  return arguments;
}

struct Image {
  int64_t height = 0, width = 0;
  std::vector<uint8_t> pixels;  // [height, width, 3], RGB
};

// Reads a binary PPM image, which needs no library. Any decoder that gives RGB bytes will do.
inline Image read_ppm(const std::filesystem::path& path) {
  constexpr int64_t kLongestSide = 1 << 15;
  std::ifstream file(path, std::ios::binary);
  std::string magic;
  Image image;
  int white = 0;
  file >> magic >> image.width >> image.height >> white;
  if (!file || magic != "P6" || white != 255 || std::min(image.height, image.width) < 1 ||
      std::max(image.height, image.width) > kLongestSide) {
    throw std::runtime_error(path.string() + " cannot be read as an 8-bit binary PPM image");
  }
  file.get();
  image.pixels.resize(image.height * image.width * 3);
  if (!file.read(reinterpret_cast<char*>(image.pixels.data()), image.pixels.size())) {
    throw std::runtime_error(path.string() + " is cut off");
  }
  return image;
}

// Views of the model's outputs. The first `count` rows are detections, best first.
struct Detections {
  const float* boxes;  // [D, 4]: x1, y1, x2, y2
  const float* scores;
  const int64_t* labels;
  int64_t count;
  const float* masks = nullptr;  // [D, side, side], if the model has a mask head
  int64_t side = 0;
  // With fine masks:
  const float* coefficients = nullptr;  // [D, 1 + K, side, side]
  const float* bases = nullptr;         // [K, canvas height, canvas width]
  const float* scale = nullptr;         // the image's pixels for each of the canvas, along x and y
  std::array<int64_t, 3> bases_shape{};
};

struct Grid {
  const float* values;
  int64_t rows, columns;

  // Samples bilinearly, with zeros beyond the edge. Cell centres lie at whole numbers.
  float at(float v, float u) const {
    const auto cell = [&](int64_t y, int64_t x) {
      return y < 0 || y >= rows || x < 0 || x >= columns ? 0 : values[y * columns + x];
    };
    const int64_t row = std::floor(v), column = std::floor(u);
    const float down = v - row, across = u - column;
    const float above = cell(row, column) * (1 - across) + cell(row, column + 1) * across;
    const float below = cell(row + 1, column) * (1 - across) + cell(row + 1, column + 1) * across;
    return above * (1 - down) + below * down;
  }
};

using Box = std::array<float, 4>;

// Returns the part of the image that a mask spans, by the `paste` rule in the model's metadata.
inline Box mask_frame(const float* box, int64_t side, const std::string& rule) {
  Box frame{box[0], box[1], box[2], box[3]};
  if (rule == "exact") return frame;
  // whole_pixels: the box grows by one cell, is truncated to whole pixels, and shrinks again.
  for (int axis = 0; axis < 2; ++axis) {
    const float centre = (box[axis + 2] + box[axis]) / 2;
    const float half = (box[axis + 2] - box[axis]) / 2 * ((side + 2.0f) / side);
    const float low = std::trunc(centre - half), high = std::trunc(centre + half) + 1;
    const float border = (high - low) / (side + 2);
    frame[axis] = low + border;
    frame[axis + 2] = high - border;
  }
  return frame;
}

// Returns the mask as [height, width] of 0 and 255, sampled bilinearly at the pixels' centres.
inline std::vector<uint8_t> paste(const Grid& mask, const Box& frame, const Image& image) {
  const auto [x1, y1, x2, y2] = frame;
  std::vector<uint8_t> pasted(image.height * image.width);
  for (int64_t y = std::max(y1, 0.0f); y < image.height && y < y2; ++y) {
    const float v = (y + 0.5f - y1) / (y2 - y1) * mask.rows - 0.5f;
    for (int64_t x = std::max(x1, 0.0f); x < image.width && x < x2; ++x) {
      const float u = (x + 0.5f - x1) / (x2 - x1) * mask.columns - 0.5f;
      pasted[y * image.width + x] = mask.at(v, u) >= 0.5f ? 255 : 0;
    }
  }
  return pasted;
}

// Draws a detection's fine mask on the canvas, and pastes that.
inline std::vector<uint8_t> paste_fine(const Detections& found, int64_t row, const Image& image) {
  const auto [count, height, width] = found.bases_shape;
  const int64_t side = found.side;
  const float *box = found.boxes + 4 * row, *scale = found.scale;
  const float *own = found.coefficients + row * (1 + count) * side * side, last = side - 1;
  const float x1 = box[0] / scale[0], y1 = box[1] / scale[1];
  const float x2 = box[2] / scale[0], y2 = box[3] / scale[1];
  std::vector<float> canvas(height * width);
  for (int64_t y = y1; y < height && y < y2; ++y) {
    const float v = std::clamp((y + 0.5f - y1) / (y2 - y1) * side - 0.5f, 0.0f, last);
    for (int64_t x = x1; x < width && x < x2; ++x) {
      const float u = std::clamp((x + 0.5f - x1) / (x2 - x1) * side - 0.5f, 0.0f, last);
      float logit = Grid{own, side, side}.at(v, u);
      for (int64_t k = 0; k < count; ++k) {
        const float weight = Grid{own + (1 + k) * side * side, side, side}.at(v, u);
        logit += weight * found.bases[(k * height + y) * width + x];
      }
      const float in_box = (std::min<float>(y + 1, y2) - std::max<float>(y, y1)) *
                           (std::min<float>(x + 1, x2) - std::max<float>(x, x1));
      canvas[y * width + x] = in_box / (1 + std::exp(-logit));
    }
  }
  return paste({canvas.data(), height, width}, {0, 0, width * scale[0], height * scale[1]}, image);
}

// Prints `label score x1 y1 x2 y2` for each detection, and saves its mask as MASK_FOLDER/N.pgm.
inline void report(const Detections& found, const Image& image, const std::string& paste_rule,
                   const Arguments& arguments) {
  for (int64_t row = 0; row < found.count && found.scores[row] > arguments.threshold; ++row) {
    const float* box = found.boxes + 4 * row;
    std::printf("%d %.5f %.3f %.3f %.3f %.3f\n", static_cast<int>(found.labels[row]),
                found.scores[row], box[0], box[1], box[2], box[3]);
    if (!found.masks || arguments.mask_folder.empty()) continue;

    const Grid mask{found.masks + row * found.side * found.side, found.side, found.side};
    const auto pasted = found.bases ? paste_fine(found, row, image)
                                    : paste(mask, mask_frame(box, found.side, paste_rule), image);
    std::filesystem::create_directories(arguments.mask_folder);
    const auto path = arguments.mask_folder / (std::to_string(row) + ".pgm");
    std::ofstream file(path, std::ios::binary);
    file << "P5\n" << image.width << ' ' << image.height << "\n255\n";
    file.write(reinterpret_cast<const char*>(pasted.data()), pasted.size());
    if (!file.flush()) throw std::runtime_error(path.string() + " could not be written");
  }
}
