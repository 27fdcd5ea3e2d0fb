"""Putting isodelta into other libraries' models. Nothing happens until it is asked for."""

from isodelta.integrations import diffusers

__all__ = ["diffusers"]
