"""The fast paths of serving on CUDA: passes as CUDA graphs, and compiled transformer blocks inside them."""
