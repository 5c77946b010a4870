// A stable descending argsort of floats, by radix. PyTorch's takes longer than the NMS after it.
#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "runtime.h"

namespace detkit {

// Rises as the score falls. A float is a sign and a magnitude, and both zeros give one key.
inline std::uint32_t descending_key(float score) {
  std::uint32_t bits;
  std::memcpy(&bits, &score, sizeof bits);
  const std::uint32_t middle = 1u << 31;
  return bits & middle ? bits : middle - bits;
}

// The rows of `scores` [count], best first. `count` is below 2^32.
inline std::vector<std::uint64_t> rank_rows(const float* scores, int64_t count) {
  constexpr int kPasses = 3, kBits = 11;
  const auto digit = [](std::uint64_t item, int pass) {
    return item >> (32 + kBits * pass) & ((1 << kBits) - 1);
  };
  std::vector<std::uint64_t> items(count), moved(count);  // each a key above its row
  std::vector<std::array<std::uint32_t, 1 << kBits>> places(kPasses);
  for (int64_t row = 0; row < count; ++row) {
    items[row] = std::uint64_t{descending_key(scores[row])} << 32 | row;
    for (int pass = 0; pass < kPasses; ++pass) ++places[pass][digit(items[row], pass)];
  }
  for (int pass = 0; pass < kPasses; ++pass) {
    std::uint32_t taken = 0;
    for (std::uint32_t& place : places[pass]) taken += std::exchange(place, taken);
    for (const std::uint64_t item : items) moved[places[pass][digit(item, pass)]++] = item;
    items.swap(moved);
  }
  for (std::uint64_t& item : items) item &= 0xFFFFFFFF;
  return items;
}

}  // namespace detkit
