"""ONNX models: a reader, a writer and op tables."""
