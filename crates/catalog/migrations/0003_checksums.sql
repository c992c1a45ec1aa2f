-- The checksum of each migration that this catalog has had.
CREATE TABLE migrations (
    version BIGINT PRIMARY KEY,
    checksum TEXT NOT NULL
);
