"""The functions of SGLang 1.0."""
