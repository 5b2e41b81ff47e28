"""This runtime runs ONNX models through ONNX Runtime."""
