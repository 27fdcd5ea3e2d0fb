"""Triton kernels for any GPU, dtype and head size: `plan`, then `prepare` and `chain` for each window of tokens."""
