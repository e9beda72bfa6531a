-- The tables of state version 2. Times are in milliseconds since 1970.

-- The triggers below keep the counts, so that no quota needs a scan.
CREATE TABLE tenants (
    name TEXT PRIMARY KEY,
    runs INTEGER NOT NULL DEFAULT 0,
    cpu_microseconds INTEGER NOT NULL DEFAULT 0,
    queued_jobs INTEGER NOT NULL DEFAULT 0,
    job_bytes INTEGER NOT NULL DEFAULT 0,
    blob_bytes INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE jobs (
    -- About its time in microseconds, and above that of every earlier job.
    sequence INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    tenant TEXT NOT NULL,
    kind TEXT NOT NULL,
    idempotency_key TEXT,
    request_sha256 BLOB NOT NULL,
    -- Of the request that submitted it.
    key_name TEXT,
    request_id TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'queued',
    -- Only the node that made the latest attempt may store a result.
    node INTEGER,
    attempts INTEGER NOT NULL DEFAULT 0,
    needs_callback INTEGER NOT NULL,
    created INTEGER NOT NULL,
    ended INTEGER,
    expires INTEGER,
    bytes INTEGER NOT NULL,
    UNIQUE (tenant, idempotency_key)
) STRICT;
CREATE INDEX jobs_by_tenant ON jobs (tenant, sequence);
CREATE INDEX jobs_by_state ON jobs (state, tenant, sequence);
CREATE INDEX jobs_by_expiry ON jobs (expires) WHERE expires IS NOT NULL;

-- Apart from the jobs, so that a change of state rewrites neither.
CREATE TABLE requests (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, body BLOB NOT NULL) STRICT;
CREATE TABLE results (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, body BLOB NOT NULL) STRICT;

CREATE TRIGGER job_added AFTER INSERT ON jobs BEGIN
    INSERT INTO tenants (name) VALUES (new.tenant) ON CONFLICT DO NOTHING;
    UPDATE tenants SET queued_jobs = queued_jobs + 1, job_bytes = job_bytes + new.bytes WHERE name = new.tenant;
END;
CREATE TRIGGER job_changed AFTER UPDATE OF state, bytes ON jobs BEGIN
    UPDATE tenants SET
        queued_jobs = queued_jobs + (new.state = 'queued') - (old.state = 'queued'),
        job_bytes = job_bytes + new.bytes - old.bytes
    WHERE name = new.tenant;
END;
CREATE TRIGGER job_removed AFTER DELETE ON jobs BEGIN
    UPDATE tenants SET queued_jobs = queued_jobs - (old.state = 'queued'), job_bytes = job_bytes - old.bytes
    WHERE name = old.tenant;
END;

-- The content is in blobs/TENANT/ID. Each takes at least one block there.
CREATE TABLE blobs (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    size INTEGER NOT NULL,
    created INTEGER NOT NULL,
    PRIMARY KEY (tenant, id)
) STRICT;
CREATE TRIGGER blob_added AFTER INSERT ON blobs BEGIN
    INSERT INTO tenants (name) VALUES (new.tenant) ON CONFLICT DO NOTHING;
    UPDATE tenants SET blob_bytes = blob_bytes + max(new.size, 4096) WHERE name = new.tenant;
END;
CREATE TRIGGER blob_removed AFTER DELETE ON blobs BEGIN
    UPDATE tenants SET blob_bytes = blob_bytes - max(old.size, 4096) WHERE name = old.tenant;
END;

-- Sandboxes that a drain saved. The record is JSON, and names a snapshot in parked/TENANT/.
CREATE TABLE parked_sandboxes (id TEXT PRIMARY KEY, tenant TEXT NOT NULL, record TEXT NOT NULL) STRICT;

PRAGMA user_version = 2;
