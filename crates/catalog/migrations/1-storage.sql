-- The blobs that are in the shared store. A row outlives the blob's last hold until it is deleted there.
CREATE TABLE uploads (
    blob TEXT PRIMARY KEY,
    bytes BIGINT NOT NULL
);

-- How many rounds of merging made a layer, or NULL for a template's, which is never merged.
-- A layer that a sandbox sealed has no row.
CREATE TABLE tiers (
    blob TEXT PRIMARY KEY,
    tier BIGINT
);

-- How long a template may go unused, or NULL for ever. Without a row the server's default holds.
CREATE TABLE expiries (
    template TEXT PRIMARY KEY REFERENCES templates (id) ON DELETE CASCADE,
    seconds BIGINT,
    set_at BIGINT NOT NULL
);

-- Work that one node of a cluster is doing, and that others wait for. A node renews its turns.
CREATE TABLE turns (
    key TEXT PRIMARY KEY,
    token TEXT NOT NULL,
    until BIGINT NOT NULL
);

-- In a cluster, how to reach what a link stands for, with its logins.
CREATE TABLE logins (
    blob TEXT PRIMARY KEY,
    record TEXT NOT NULL
);

-- In a cluster, the files that were sent for builds. Of those with one key, the latest counts.
CREATE TABLE contexts (
    blob TEXT PRIMARY KEY,
    key TEXT NOT NULL,
    used_at BIGINT NOT NULL
);
CREATE INDEX contexts_by_key ON contexts (key, used_at);

-- In a cluster, the node that made a layer, which alone has it until it is uploaded.
CREATE TABLE makers (
    blob TEXT PRIMARY KEY,
    node TEXT NOT NULL
);
