"""Our own Triton kernels, each a conv with the elementwise ops that follow it."""
