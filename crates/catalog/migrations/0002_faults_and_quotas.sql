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

-- What the platform did to a sandbox that its programs may have felt.
CREATE TABLE disturbances (
    sandbox TEXT NOT NULL,
    kind TEXT NOT NULL,
    began BIGINT NOT NULL,
    ended BIGINT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (sandbox, kind, began)
);
CREATE INDEX disturbances_by_end ON disturbances (ended);

-- The encrypted reply to each recent request that had an idempotency key.
CREATE TABLE replies (
    name TEXT PRIMARY KEY,
    at BIGINT NOT NULL,
    reply TEXT NOT NULL
);
CREATE INDEX replies_by_time ON replies (at);
