"""What the operator families share. Only `launch` imports Triton."""
