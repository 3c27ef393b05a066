"""Stubs generated from protos/moorage/v1 by `make protos`."""
