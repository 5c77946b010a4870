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
  const char* names[] = {"boxes", "scores", "labels", "count", "masks"};
  const auto outputs =
      session.Run(Ort::RunOptions(), &input_name, &input, 1, names, has_masks ? 5 : 4);

  Detections found{outputs[0].GetTensorData<float>(), outputs[1].GetTensorData<float>(),
                   outputs[2].GetTensorData<int64_t>(), *outputs[3].GetTensorData<int64_t>()};
  if (has_masks) {
    found.masks = outputs[4].GetTensorData<float>();
    found.side = outputs[4].GetTensorTypeAndShapeInfo().GetShape().back();
  }
  report(found, image, paste_rule, arguments);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
