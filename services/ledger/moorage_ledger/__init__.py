"""The ledger service: state, history and usage in Postgres."""
