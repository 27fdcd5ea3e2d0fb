"""Rotary position embedding over the frames, rows and columns of a video."""
