"""The functions of vLLM 0.36."""
