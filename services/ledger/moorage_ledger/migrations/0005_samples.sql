-- The fleet's figures over short periods. samples.py gives the order of the array.
CREATE TABLE samples (
    at_ms bigint PRIMARY KEY,
    figures double precision[] NOT NULL
);

-- GPU time that was stored before this has no such mark, and counts as funded.
ALTER TABLE accounts ADD COLUMN unfunded boolean NOT NULL DEFAULT false;
