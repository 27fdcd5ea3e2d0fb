"""Histories of many sequences, from which prefill, decode and verify continue with the training forward's bits."""

from isodelta.cache.api import StateCache

__all__ = ["StateCache"]
