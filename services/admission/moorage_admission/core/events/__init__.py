"""Applies each kind of event to the state: clients' requests, the adapter's view, timeouts and samples."""
