"""Prediction: from a checkpoint or an ONNX file and an image to detections, pictures and files."""
