"""The passes that the GPU runtimes share: finding calls, following strides, and fusing kernels."""
