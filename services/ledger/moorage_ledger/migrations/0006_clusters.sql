-- In a hub's ledger, the member in which the GPU time was used. It is part of an account's id only if it is not empty.
ALTER TABLE accounts ADD COLUMN cluster bytea NOT NULL DEFAULT '';
