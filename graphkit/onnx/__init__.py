"""Writing models as ONNX files."""
