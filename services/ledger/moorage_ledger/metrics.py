"""The ledger's Prometheus metrics."""

from prometheus_client import Counter, Gauge

DATABASE_UP = Gauge("moorage_ledger_database_up", "1 while Postgres answers, and otherwise 0.")
EPOCH = Gauge("moorage_ledger_epoch", "The latest leader epoch that this replica has served.")
COMMITS = Counter("moorage_ledger_commits", "Records stored. A repeated commit is not counted.")
COMMITTED_BYTES = Counter("moorage_ledger_committed_bytes", "Size of the records stored.")
PRUNED = Counter("moorage_ledger_pruned_rows", "Rows deleted for their age.", ["table"])
