"""The ONNX file: its metadata, analysis and editing."""
