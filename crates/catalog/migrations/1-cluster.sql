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
