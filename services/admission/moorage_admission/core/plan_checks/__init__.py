"""Checks placement's plans again, with none of the solver's code."""
