"""Replays traces through the production admission and placement code, on a virtual clock."""
