"""Works out what to do to a cluster and what to report of it. It does no I/O and reads no clock."""
