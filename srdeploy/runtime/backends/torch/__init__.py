"""PyTorch, running the ONNX graph itself."""
