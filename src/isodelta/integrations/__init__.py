"""Putting isodelta into other libraries' models. Nothing happens until it is asked for."""

from isodelta.integrations import diffusers, fla, transformers

__all__ = ["diffusers", "fla", "transformers"]
