"""The optimized runtimes that `sprompts bench` compares with: int8 on a CPU, and compiled bf16 on CUDA."""
