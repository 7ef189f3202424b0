"""A fitted classifier as one ONNX file, which serves without torch."""
