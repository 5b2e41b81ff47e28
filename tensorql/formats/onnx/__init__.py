"""ONNX models are read as protocol buffers, without the onnx library."""
