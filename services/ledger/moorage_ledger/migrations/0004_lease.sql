-- One row. It is apart from `leader`, whose row a large commit keeps locked for longer than a lease lasts.
CREATE TABLE lease (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    epoch bigint NOT NULL,
    holder bytea NOT NULL DEFAULT '',
    address bytea NOT NULL DEFAULT '',
    ends_at timestamptz NOT NULL DEFAULT '-infinity'
);
INSERT INTO lease (epoch) SELECT epoch FROM leader;
