CREATE TABLE checkpoints (
    id TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    tree TEXT NOT NULL,
    -- It counts before the one in the record, which may have been deleted.
    parent TEXT,
    name TEXT,
    created_at BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX checkpoints_by_team ON checkpoints (team, created_at, id);
CREATE INDEX checkpoints_by_tree ON checkpoints (tree, created_at, id);

-- The trees that may have checkpoints with no name.
CREATE TABLE trees (
    id TEXT PRIMARY KEY,
    -- Since when it has been seen to have no sandbox.
    empty_since BIGINT
);

CREATE TABLE run_leases (
    team TEXT NOT NULL,
    run TEXT NOT NULL,
    seconds BIGINT NOT NULL,
    -- New with each renewal. A lease has run out once it is seen unchanged for its length.
    renewal TEXT NOT NULL,
    PRIMARY KEY (team, run)
);
