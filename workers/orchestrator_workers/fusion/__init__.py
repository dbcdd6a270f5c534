"""The rewrite that puts fused kernels in place of a model's own layers, wherever they compute the same."""
