"""This cluster as a member of a hub: it makes offers, and runs what the hub dispatches."""
