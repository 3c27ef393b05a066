-- By the hour in which each sample ended: the GPU time that was measured, and the part of it that was busy.
CREATE TABLE utilisation (
    start_at_ms bigint NOT NULL,
    account uuid NOT NULL,
    measured_gpu_ms numeric NOT NULL,
    busy_gpu_ms numeric NOT NULL,
    PRIMARY KEY (start_at_ms, account)
) WITH (fillfactor = 80);
