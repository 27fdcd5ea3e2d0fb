"""Calls on plain states that the caller owns, for the adapters: pools, output buffers and checkpoints.

These calls change their arguments in place, never sync with the host, and have no backward.
"""

from isodelta._delta.pool.batch import Batch
from isodelta._delta.pool.checkpoints import Checkpoints
from isodelta._delta.pool.staging import FP8

__all__ = ["FP8", "Batch", "Checkpoints"]
