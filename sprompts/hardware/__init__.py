"""Device and precision selection, linear kernels, CUDA graphs and memory handling."""
