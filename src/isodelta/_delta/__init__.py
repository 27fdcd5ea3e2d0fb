"""The delta rules."""
