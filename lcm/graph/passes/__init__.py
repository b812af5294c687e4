"""Passes from one graph to another: fusion, recomputation, bucketing and ordering."""
