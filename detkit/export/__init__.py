"""A trained model as a file that runs without detkit: ONNX, torch.export or AOTInductor."""
