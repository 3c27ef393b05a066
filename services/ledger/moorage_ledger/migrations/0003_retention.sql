-- One row. Closed intervals that ended before this time may have been deleted. Their rollups never are.
CREATE TABLE retention (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    pruned_before_ms bigint NOT NULL DEFAULT 0
);
INSERT INTO retention DEFAULT VALUES;

-- interval_ends has the others.
CREATE INDEX gpuless_interval_ends ON intervals (end_at_ms) WHERE end_at_ms > 0 AND gpus = 0;
