"""Campaigns: a seeded, endless plan of work, traced ahead, and measured into a store until time is up."""
