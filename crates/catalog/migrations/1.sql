-- Times are microseconds since 1970. Columns named `record` hold JSON.

-- Who needs what. An item is a snapshot or a blob, and goes when its last holder does.
CREATE TABLE holds (
    holder TEXT NOT NULL,
    item TEXT NOT NULL,
    PRIMARY KEY (holder, item)
);
CREATE INDEX holds_by_item ON holds (item);

CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL,
    level TEXT NOT NULL,
    -- The host's boot when it was written. Unsynced data does not outlive that boot.
    boot TEXT NOT NULL
);
CREATE INDEX snapshots_by_level ON snapshots (level);

-- Work that need not be done twice: a converted layer, or a template booted in another size.
CREATE TABLE results (
    key TEXT PRIMARY KEY,
    item TEXT NOT NULL
);
CREATE INDEX results_by_item ON results (item);

CREATE TABLE templates (
    id TEXT PRIMARY KEY,
    name TEXT UNIQUE,
    kind TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    spawn_count BIGINT NOT NULL DEFAULT 0,
    last_spawned_at BIGINT
);

CREATE TABLE builds (
    id TEXT PRIMARY KEY,
    template TEXT NOT NULL REFERENCES templates (id),
    snapshot TEXT NOT NULL REFERENCES snapshots (id),
    -- The image that was pulled, or the sandbox that was captured.
    source TEXT NOT NULL,
    created_at BIGINT NOT NULL
);
CREATE INDEX builds_by_template ON builds (template);
CREATE INDEX builds_by_snapshot ON builds (snapshot);
CREATE INDEX builds_by_source ON builds (source);

CREATE TABLE tags (
    template TEXT NOT NULL REFERENCES templates (id),
    tag TEXT NOT NULL,
    build TEXT NOT NULL REFERENCES builds (id),
    PRIMARY KEY (template, tag)
);
CREATE INDEX tags_by_build ON tags (build);

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    state TEXT NOT NULL,
    template TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    -- When a paused sandbox next needs attention: its deletion, or its resume after a restart.
    due_at BIGINT,
    idempotency_key TEXT UNIQUE,
    record TEXT NOT NULL
);
CREATE INDEX sandboxes_by_start ON sandboxes (started_at, id);
CREATE INDEX sandboxes_by_state ON sandboxes (state, started_at, id);
CREATE INDEX sandboxes_by_due ON sandboxes (due_at);

CREATE TABLE sandbox_metadata (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (sandbox, key)
);
CREATE INDEX sandbox_metadata_by_pair ON sandbox_metadata (key, value);

-- The log and the usage samples of a sandbox's earlier runs.
CREATE TABLE sandbox_journals (
    sandbox TEXT PRIMARY KEY REFERENCES sandboxes (id) ON DELETE CASCADE,
    record TEXT NOT NULL
);

CREATE TABLE secrets (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    value TEXT NOT NULL,
    version BIGINT NOT NULL,
    metadata TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL
);

CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    token TEXT NOT NULL
);

CREATE TABLE sandbox_volumes (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    volume TEXT NOT NULL REFERENCES volumes (id),
    PRIMARY KEY (sandbox, volume)
);
CREATE INDEX sandbox_volumes_by_volume ON sandbox_volumes (volume);
