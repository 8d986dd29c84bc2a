"""The Triton back end. Base matmuls are cuBLAS's; nothing here uses atomics, so a step's bits repeat."""
