"""Continual learning baselines. The daemon serves none of them."""
