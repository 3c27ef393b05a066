"""Immutable domain values. Each mirrors the protobuf message of the same name, which documents it."""
