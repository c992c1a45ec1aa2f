-- What a sandbox did, for a while after it has gone.
CREATE TABLE histories (
    sandbox TEXT PRIMARY KEY REFERENCES ends (sandbox) ON DELETE CASCADE,
    ended_at BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX histories_by_time ON histories (ended_at);

CREATE TABLE last_states (
    sandbox TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    ended_at BIGINT NOT NULL,
    until BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX last_states_by_team ON last_states (team, ended_at);

-- What webhooks have yet to accept.
CREATE TABLE events (
    id TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    at BIGINT NOT NULL,
    due_at BIGINT NOT NULL,
    tries BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX events_by_team ON events (team, due_at);
