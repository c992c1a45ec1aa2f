-- On PostgreSQL, the number of each connection's latest transaction. It tells a client whose
-- connection broke during a commit whether that commit was made.
CREATE TABLE receipts (
    id TEXT PRIMARY KEY,
    number BIGINT NOT NULL,
    at BIGINT NOT NULL
);

-- Counts the snapshots that each node has synced. The node's store keeps the same count, so a
-- catalog with a lower one has been restored from a backup.
CREATE TABLE generations (
    node TEXT PRIMARY KEY,
    number BIGINT NOT NULL
);

-- What each team with a quota of stored bytes had when it was last measured.
CREATE TABLE stored_bytes (
    team TEXT PRIMARY KEY,
    bytes BIGINT NOT NULL
);
