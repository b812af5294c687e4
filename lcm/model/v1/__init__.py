"""Answering with a bundle of version 1. Nothing trains these any more, so its answers must not change."""

from lcm.model.v1.bundle import BundleV1

__all__ = ["BundleV1"]
