// Runs the model.onnx of `detkit export format=onnx`.
#include <onnxruntime_cxx_api.h>

#include "../detections.h"

int main(int count, char** words) try {
  const Arguments arguments = parse_arguments(count, words);
  Image image = read_ppm(arguments.image);

  Ort::Env environment;
  Ort::Session session(environment, arguments.model.c_str(), Ort::SessionOptions());
  const auto rule = session.GetModelMetadata().LookupCustomMetadataMapAllocated(
      "paste", Ort::AllocatorWithDefaultOptions());
  if (!rule) throw std::runtime_error("the model was not exported by detkit");
  const std::string paste_rule = rule.get();
  const bool has_masks = paste_rule != "none";

  const int64_t shape[] = {image.height, image.width, 3};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto input =
      Ort::Value::CreateTensor(memory, image.pixels.data(), image.pixels.size(), shape, 3);
  const char* input_name = "image";
  const auto present = session.GetOutputNames();
  const bool is_fine = std::count(present.begin(), present.end(), "mask_bases");
  const char* names[] = {"boxes", "scores", "labels", "count", "masks",
                         "mask_coefficients", "mask_bases", "mask_scale"};
  const auto outputs =
      session.Run(Ort::RunOptions(), &input_name, &input, 1, names, 4 + has_masks + 3 * is_fine);

  Detections found{outputs[0].GetTensorData<float>(), outputs[1].GetTensorData<float>(),
                   outputs[2].GetTensorData<int64_t>(), *outputs[3].GetTensorData<int64_t>()};
  if (has_masks) {
    found.masks = outputs[4].GetTensorData<float>();
    found.side = outputs[4].GetTensorTypeAndShapeInfo().GetShape().back();
  }
  if (is_fine) {
    found.coefficients = outputs[5].GetTensorData<float>();
    found.bases = outputs[6].GetTensorData<float>();
    found.scale = outputs[7].GetTensorData<float>();
    const auto sides = outputs[6].GetTensorTypeAndShapeInfo().GetShape();
    found.bases_shape = {sides[0], sides[1], sides[2]};
  }
  report(found, image, paste_rule, arguments);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
