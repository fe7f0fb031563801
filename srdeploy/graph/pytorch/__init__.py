"""An ONNX graph as PyTorch calls, for inference and for fine-tuning."""
