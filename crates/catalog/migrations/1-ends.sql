-- How each sandbox ended, for some days after it has gone.
CREATE TABLE ends (
    sandbox TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    cause TEXT NOT NULL,
    ended_at BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX ends_by_team ON ends (team, ended_at, sandbox);
CREATE INDEX ends_by_time ON ends (ended_at);
-- Nearly all are killed, and the others are what is looked for.
CREATE INDEX ends_by_cause ON ends (team, cause, ended_at, sandbox) WHERE cause <> 'killed';

CREATE TABLE end_metadata (
    sandbox TEXT NOT NULL REFERENCES ends (sandbox) ON DELETE CASCADE,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (sandbox, key)
);
CREATE INDEX end_metadata_by_pair ON end_metadata (key, value);
