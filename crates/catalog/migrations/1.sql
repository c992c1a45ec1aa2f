-- Times are microseconds since 1970. Columns named `record` hold JSON.
-- Columns named `node` hold the id of a cluster's node, and are empty on a single machine.

-- Who needs what. An item is a snapshot or a blob, and goes when its last holder does.
CREATE TABLE holds (
    holder TEXT NOT NULL,
    item TEXT NOT NULL,
    -- Where the holder is an operation under way, the node that runs it.
    node TEXT,
    PRIMARY KEY (holder, item)
);
CREATE INDEX holds_by_item ON holds (item, holder);
CREATE INDEX holds_by_node ON holds (node) WHERE node IS NOT NULL;

CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL,
    level TEXT NOT NULL,
    -- Until it is stored, only this node has all of it.
    node TEXT NOT NULL,
    -- The host's boot when it was written. Unsynced data does not outlive that boot.
    boot TEXT NOT NULL
);
-- postgres: ALTER TABLE snapshots ADD COLUMN rowid BIGSERIAL;
CREATE INDEX snapshots_by_level ON snapshots (level, node);

-- Work that need not be done twice: a converted layer, or a template booted in another size.
CREATE TABLE results (
    key TEXT PRIMARY KEY,
    item TEXT NOT NULL
);
CREATE INDEX results_by_item ON results (item);

CREATE TABLE templates (
    id TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    name TEXT,
    -- Every team may start it.
    shared BOOLEAN NOT NULL DEFAULT FALSE,
    kind TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    UNIQUE (name, team)
);

-- How often a template was started, in several rows so that starts do not queue for one.
CREATE TABLE spawns (
    template TEXT NOT NULL REFERENCES templates (id) ON DELETE CASCADE,
    stripe BIGINT NOT NULL,
    count BIGINT NOT NULL,
    last_at BIGINT NOT NULL,
    PRIMARY KEY (template, stripe)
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
    team TEXT NOT NULL,
    state TEXT NOT NULL,
    -- Its owner, which alone may change it.
    node TEXT NOT NULL,
    snapshot TEXT NOT NULL,
    template TEXT NOT NULL,
    tree TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    -- When a paused sandbox next needs attention: its deletion, or its resume after a restart.
    due_at BIGINT,
    -- Until when it counts against its team's quota of what runs, with the next two.
    counts_until BIGINT NOT NULL,
    cpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    -- With the team before it.
    idempotency_key TEXT UNIQUE,
    record TEXT NOT NULL
);
CREATE INDEX sandboxes_by_start ON sandboxes (team, started_at, id);
CREATE INDEX sandboxes_by_state ON sandboxes (state, team, started_at, id);
CREATE INDEX sandboxes_by_tree ON sandboxes (tree);
CREATE INDEX sandboxes_by_count ON sandboxes (team, counts_until, cpus, memory_mib);
CREATE INDEX sandboxes_by_due ON sandboxes (node, due_at) WHERE due_at IS NOT NULL;
-- postgres: CREATE INDEX sandboxes_by_node ON sandboxes (node);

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
    team TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    version BIGINT NOT NULL,
    metadata TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    UNIQUE (team, name)
);

CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    name TEXT NOT NULL,
    token TEXT NOT NULL,
    UNIQUE (team, name)
);

CREATE TABLE sandbox_volumes (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    volume TEXT NOT NULL REFERENCES volumes (id),
    PRIMARY KEY (sandbox, volume)
);
CREATE INDEX sandbox_volumes_by_volume ON sandbox_volumes (volume);
