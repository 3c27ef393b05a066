-- Amounts are in thousandths of a GPU. The rows that are there count whole GPUs, and their accounts say so,
-- which spares rewriting them. New time goes to new accounts, since the id now covers the columns below.
ALTER TABLE intervals RENAME COLUMN gpus TO amount;
ALTER TABLE rollups RENAME COLUMN gpus TO amount;
ALTER TABLE rollups RENAME COLUMN gpus_by_time TO amount_by_time;
ALTER TABLE accounts ADD COLUMN milli_gpus_per_unit integer NOT NULL DEFAULT 1000;
ALTER TABLE accounts ALTER COLUMN milli_gpus_per_unit SET DEFAULT 1;

-- GPUs that were left unusable, and not held.
ALTER TABLE accounts ADD COLUMN stranded boolean NOT NULL DEFAULT false;

-- The queues above its queue at the time, each followed by a line break. schema.py fills it for the rows that are there.
ALTER TABLE accounts ADD COLUMN ancestors bytea NOT NULL DEFAULT '';

-- One row, with the id of the transaction that wrote it. In a copy that was restored from a dump, another has.
CREATE TABLE restore_mark (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    written_by bigint NOT NULL DEFAULT txid_current() % 4294967296
);
INSERT INTO restore_mark DEFAULT VALUES;
