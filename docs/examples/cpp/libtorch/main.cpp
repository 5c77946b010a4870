// Runs the model.pt2 of `detkit export format=aoti`.
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "../detections.h"

int main(int count, char** words) try {
  const Arguments arguments = parse_arguments(count, words);
  Image image = read_ppm(arguments.image);

  c10::InferenceMode no_gradients;
  torch::inductor::AOTIModelPackageLoader model(arguments.model.string());
  const std::string paste_rule = model.get_metadata().at("paste");

  // In the order of `outputs` in model.json: boxes, scores, labels, count and masks.
  auto outputs =
      model.run({at::from_blob(image.pixels.data(), {image.height, image.width, 3}, at::kByte)});
  for (auto& output : outputs) output = output.contiguous();

  Detections found{outputs[0].data_ptr<float>(), outputs[1].data_ptr<float>(),
                   outputs[2].data_ptr<int64_t>(), outputs[3].item<int64_t>()};
  if (paste_rule != "none") {
    found.masks = outputs[4].data_ptr<float>();
    found.side = outputs[4].size(-1);
  }
  if (model.get_metadata().at("outputs").find("\"mask_bases\"") != std::string::npos) {
    const auto fine = outputs.end() - 3;  // the last three
    found.coefficients = fine[0].data_ptr<float>();
    found.bases = fine[1].data_ptr<float>();
    found.scale = fine[2].data_ptr<float>();
    found.bases_shape = {fine[1].size(0), fine[1].size(1), fine[1].size(2)};
  }
  report(found, image, paste_rule, arguments);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
