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

-- A build from its request on. One that succeeds also gets a row in `builds`, under the same id.
CREATE TABLE attempts (
    id TEXT PRIMARY KEY,
    template TEXT NOT NULL REFERENCES templates (id) ON DELETE CASCADE,
    ended BOOLEAN NOT NULL,
    updated_at BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX attempts_by_template ON attempts (template, ended);
CREATE INDEX attempts_by_time ON attempts (updated_at);

CREATE TABLE attempt_logs (
    attempt TEXT NOT NULL REFERENCES attempts (id) ON DELETE CASCADE,
    position BIGINT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (attempt, position)
);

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

CREATE TABLE agreements (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

-- A single machine has no rows here. Times are by the database's clock, so no two clocks are compared.
CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    address TEXT NOT NULL,
    state TEXT NOT NULL,
    drained BOOLEAN NOT NULL DEFAULT FALSE,
    fenced BOOLEAN NOT NULL DEFAULT FALSE,
    given_up BOOLEAN NOT NULL DEFAULT FALSE,
    -- The process that holds the lease, how long that lasts, and the number of its last renewal.
    run TEXT NOT NULL,
    lease BIGINT NOT NULL,
    renewals BIGINT NOT NULL,
    renewed_at BIGINT NOT NULL,
    -- It has been in touch without a break since then.
    steady_since BIGINT NOT NULL,
    -- The ids of the nodes that may uphold its lease, with spaces between them.
    witnesses TEXT NOT NULL,
    report TEXT
);
-- postgres: CREATE FUNCTION clock_micros() RETURNS BIGINT LANGUAGE sql STABLE
-- postgres: AS 'SELECT CAST(EXTRACT(EPOCH FROM statement_timestamp()) * 1000000 AS BIGINT)';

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
