"""The Hopper backend of `StateCache`: new tokens join their sequence's open tile, and that tile is replayed."""
