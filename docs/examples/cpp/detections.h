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
inline std::vector<uint8_t> paste(const float* mask, int64_t side, const Box& frame,
                                  int64_t height, int64_t width) {
  const auto cell = [&](int64_t row, int64_t column) {
    return row < 0 || row >= side || column < 0 || column >= side ? 0 : mask[row * side + column];
  };
  const auto [x1, y1, x2, y2] = frame;
  std::vector<uint8_t> pasted(height * width);
  for (int64_t y = std::max(y1, 0.0f); y < height && y < y2; ++y) {
    const float v = (y + 0.5f - y1) / (y2 - y1) * side - 0.5f;
    for (int64_t x = std::max(x1, 0.0f); x < width && x < x2; ++x) {
      const float u = (x + 0.5f - x1) / (x2 - x1) * side - 0.5f;
      const int64_t row = std::floor(v), column = std::floor(u);
      const float down = v - row, across = u - column;
      const float above = cell(row, column) * (1 - across) + cell(row, column + 1) * across;
      const float below = cell(row + 1, column) * (1 - across) + cell(row + 1, column + 1) * across;
      pasted[y * width + x] = above * (1 - down) + below * down >= 0.5f ? 255 : 0;
    }
  }
  return pasted;
}

// Prints `label score x1 y1 x2 y2` for each detection, and saves its mask as MASK_FOLDER/N.pgm.
inline void report(const Detections& found, const Image& image, const std::string& paste_rule,
                   const Arguments& arguments) {
  for (int64_t row = 0; row < found.count && found.scores[row] > arguments.threshold; ++row) {
    const float* box = found.boxes + 4 * row;
    std::printf("%d %.5f %.3f %.3f %.3f %.3f\n", static_cast<int>(found.labels[row]),
                found.scores[row], box[0], box[1], box[2], box[3]);
    if (!found.masks || arguments.mask_folder.empty()) continue;

    const auto pasted = paste(found.masks + row * found.side * found.side, found.side,
                              mask_frame(box, found.side, paste_rule), image.height, image.width);
    std::filesystem::create_directories(arguments.mask_folder);
    const auto path = arguments.mask_folder / (std::to_string(row) + ".pgm");
    std::ofstream file(path, std::ios::binary);
    file << "P5\n" << image.width << ' ' << image.height << "\n255\n";
    file.write(reinterpret_cast<const char*>(pasted.data()), pasted.size());
    if (!file.flush()) throw std::runtime_error(path.string() + " could not be written");
  }
}
