-- Counts the changes to teams and keys, so that a server reads only the rows that are new to it.
CREATE TABLE roster (revision BIGINT NOT NULL);
INSERT INTO roster (revision) VALUES (1);

CREATE TABLE teams (
    name TEXT PRIMARY KEY,
    revision BIGINT NOT NULL,
    record TEXT NOT NULL
);
INSERT INTO teams (name, revision, record) VALUES ('default', 1, '{}');

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    -- The key's SHA-256.
    hash TEXT NOT NULL,
    revision BIGINT NOT NULL,
    record TEXT NOT NULL
);

-- `team` and `api_key` are empty for a request whose key was not known.
CREATE TABLE audit (
    at BIGINT NOT NULL,
    id TEXT NOT NULL,
    team TEXT NOT NULL,
    api_key TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (at, id)
);
CREATE INDEX audit_by_team ON audit (team, at, id);
