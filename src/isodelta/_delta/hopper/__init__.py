"""Gluon kernels for Hopper, at K = V = 128 in bf16 and fp16."""
