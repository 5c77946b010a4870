// Boxes stored coordinate by coordinate, so that one box meets many in vector registers.
#pragma once

#include <algorithm>
#include <limits>

namespace detkit {

template <class T>
struct Box {
  T x1, y1, x2, y2, area;

  explicit Box(const T* corners)
      : x1(corners[0]), y1(corners[1]), x2(corners[2]), y2(corners[3]),
        area((x2 - x1) * (y2 - y1)) {}
};

template <class T, int Size>
struct alignas(64) BoxBlock {
  T x1[Size]{}, y1[Size]{}, x2[Size]{}, y2[Size]{}, area[Size];

  // An unused lane has an IoU of NaN with everything, which passes no comparison.
  BoxBlock() { std::fill_n(area, Size, std::numeric_limits<T>::quiet_NaN()); }

  void set(int lane, const Box<T>& box) {
    x1[lane] = box.x1, y1[lane] = box.y1, x2[lane] = box.x2, y2[lane] = box.y2;
    area[lane] = box.area;
  }

  T iou(int lane, const Box<T>& box) const {
    const T width = larger(smaller(x2[lane], box.x2) - larger(x1[lane], box.x1), 0);
    const T height = larger(smaller(y2[lane], box.y2) - larger(y1[lane], box.y1), 0);
    const T overlap = width * height;
    return overlap / (area[lane] + box.area - overlap);
  }

 private:
  // By value: std::min and std::max return references, which can stop vectorisation.
  static T larger(T a, T b) { return a > b ? a : b; }
  static T smaller(T a, T b) { return a < b ? a : b; }
};

}  // namespace detkit
