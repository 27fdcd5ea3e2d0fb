"""The functions of flash-linear-attention 0.6."""
