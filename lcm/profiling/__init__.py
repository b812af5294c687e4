"""Measuring: running ops and steps on real devices."""
