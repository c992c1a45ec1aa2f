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
