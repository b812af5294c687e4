"""Quantised weights. A step is traced with plain ones, and their matmuls are then replaced in its graph."""
