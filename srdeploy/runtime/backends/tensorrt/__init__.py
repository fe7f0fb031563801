"""TensorRT 10, 11 and RTX: building, caching and running engines."""
