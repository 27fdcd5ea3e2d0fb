"""Public operators that join two families."""

from isodelta._fused.api import rope_3d

__all__ = ["rope_3d"]
