"""Serving and calling gRPC: channels, TLS, authentication, errors, paging and conversion."""
