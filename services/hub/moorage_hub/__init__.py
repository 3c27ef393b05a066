"""The hub: one front door and one budget tree for several clusters."""
