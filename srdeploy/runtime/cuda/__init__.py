"""Devices, memory, streams and graphs for every GPU backend, on the CUDA driver API."""
