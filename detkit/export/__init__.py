"""Exports a trained model to run without detkit: ONNX, torch.export or AOTInductor."""
