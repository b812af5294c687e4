"""Advice: what to change so that a step fits, or runs faster."""
