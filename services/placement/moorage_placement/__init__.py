"""The placement service: on which nodes, and at whose cost."""
