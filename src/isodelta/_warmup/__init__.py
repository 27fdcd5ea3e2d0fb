"""Compiling ahead of the first request."""

from isodelta._warmup.api import warmup

__all__ = ["warmup"]
