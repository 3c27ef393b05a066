"""What makes one of several replicas the only writer of a ledger. It is no public API."""
