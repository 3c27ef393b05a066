-- Text from callers is bytea throughout, since Postgres refuses a NUL in text. Keys are made by keys.py.

-- One row. Every write updates it first, which both checks the writer and puts writes in order.
CREATE TABLE leader (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    epoch bigint NOT NULL DEFAULT 0,
    holder bytea NOT NULL DEFAULT '',
    since timestamptz,
    last_commit bigint NOT NULL DEFAULT 0,
    last_entry bigint NOT NULL DEFAULT 0
);
INSERT INTO leader DEFAULT VALUES;

-- The current state. `kind` is the field of Record that lists the object, such as 'nodes' or 'config.queues'.
CREATE TABLE objects (
    kind text COLLATE "C" NOT NULL,
    key bytea NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (kind, key)
) WITH (fillfactor = 80);

CREATE TABLE history (
    sequence bigint PRIMARY KEY,
    at_ms bigint NOT NULL,
    uid bytea NOT NULL,
    body bytea NOT NULL
);
CREATE INDEX history_by_workload ON history (uid, sequence);

-- Whom GPU time is charged to. The id is a hash of the other three, so a write needs no look-up.
CREATE TABLE accounts (
    id uuid PRIMARY KEY,
    queue bytea NOT NULL,
    submitter bytea NOT NULL,
    flavor bytea NOT NULL
);

CREATE TABLE intervals (
    uid bytea NOT NULL,
    attempt integer NOT NULL,
    part integer NOT NULL,
    account uuid NOT NULL,
    gpus bigint NOT NULL,
    start_at_ms bigint NOT NULL,
    -- 0 while it is open.
    end_at_ms bigint NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (uid, attempt, part)
);
CREATE INDEX open_intervals ON intervals (start_at_ms) INCLUDE (account, gpus) WHERE end_at_ms = 0 AND gpus > 0;
CREATE INDEX interval_starts ON intervals (start_at_ms) INCLUDE (account, gpus) WHERE end_at_ms > 0 AND gpus > 0;
CREATE INDEX interval_ends ON intervals (end_at_ms) INCLUDE (account, gpus) WHERE end_at_ms > 0 AND gpus > 0;

-- Sums over the starts (negative) and ends (positive) of closed intervals that fall in a bucket of time.
-- usage.py explains how they give GPU time. They are numeric because GPUs times a date can pass 64 bits.
CREATE TABLE rollups (
    width_ms bigint NOT NULL,
    start_at_ms bigint NOT NULL,
    account uuid NOT NULL,
    gpus numeric NOT NULL,
    gpus_by_time numeric NOT NULL,
    PRIMARY KEY (width_ms, start_at_ms, account)
) WITH (fillfactor = 80);
