"""ncnn, on the CPU. Its Winograd convs do a 3×3 conv in about a quarter of the multiplications."""
