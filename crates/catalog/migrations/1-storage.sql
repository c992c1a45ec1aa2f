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
