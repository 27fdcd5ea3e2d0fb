"""Splitting time. A segment of a sequence takes the state S that enters it to M S + N, whatever S is.

So the segments' maps are found all at once, a short scan through them gives the state that enters each segment, and
then all segments run at once as if they were sequences. Nothing is dropped. The backward does the same with the
gradient of the state, which goes through M^T.
"""

from isodelta._delta.split.passes import Routines, backward, find_maps, forward, forward_rule
from isodelta._delta.split.segments import setting

__all__ = ["Routines", "backward", "find_maps", "forward", "forward_rule", "setting"]
