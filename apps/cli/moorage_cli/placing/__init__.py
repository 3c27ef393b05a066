"""The parts of `moorage place`."""
