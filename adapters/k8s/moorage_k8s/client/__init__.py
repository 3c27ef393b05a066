"""Talks to the API server: requests, informers, the Lease and Events."""
