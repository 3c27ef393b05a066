"""Answers reads. Nothing here changes the state."""
