-- Each change is one statement or one function, so a paused node never holds a lock.
--
-- A row that a node is working on has that node's id and one of its fencing tokens. Every later write names both, so
-- the write of a node that has lost the row matches nothing. The foreign keys refuse a node that has been removed.

CREATE TABLE nodes (
    -- New at each start, and after each removal.
    id text PRIMARY KEY,
    address text NOT NULL,
    release text NOT NULL,
    -- Of the secret and the store's address. All nodes have the same.
    cluster_hash text NOT NULL,
    -- Of the policies and the toolchains' versions.
    setup_hash text NOT NULL,
    started timestamptz NOT NULL DEFAULT clock_timestamp(),
    lease interval NOT NULL,
    lease_until timestamptz NOT NULL,
    is_draining boolean NOT NULL DEFAULT true,
    free_commands bigint NOT NULL DEFAULT 0,
    free_memory bigint NOT NULL DEFAULT 0,
    sandboxes bigint NOT NULL DEFAULT 0,
    max_sandboxes bigint NOT NULL DEFAULT 0,
    utilization double precision NOT NULL DEFAULT 0,
    -- Hashes of a tenant and an image, for those that it has used most recently.
    images bigint[] NOT NULL DEFAULT '{}'
) WITH (fillfactor = 50);

-- The triggers below keep the counts, so that no quota needs a scan. The row is the lock for the tenant's quotas.
CREATE TABLE tenants (
    name text PRIMARY KEY,
    runs bigint NOT NULL DEFAULT 0,
    cpu_microseconds bigint NOT NULL DEFAULT 0,
    queued_jobs bigint NOT NULL DEFAULT 0,
    running_jobs bigint NOT NULL DEFAULT 0,
    job_bytes bigint NOT NULL DEFAULT 0,
    snapshots bigint NOT NULL DEFAULT 0,
    snapshot_bytes bigint NOT NULL DEFAULT 0,
    blob_bytes bigint NOT NULL DEFAULT 0,
    last_claim timestamptz
) WITH (fillfactor = 50);

-- The part of a tenant's max_concurrent and max_memory that one node may spend.
CREATE TABLE grants (
    node text REFERENCES nodes ON DELETE CASCADE,
    -- A tenant that a reload removes and another adds again has two on the node.
    account bigint,
    tenant text NOT NULL,
    -- Keeps a write that arrives late from undoing a newer one.
    version bigint NOT NULL,
    commands bigint NOT NULL,
    memory bigint NOT NULL,
    written timestamptz NOT NULL,
    PRIMARY KEY (node, account)
) WITH (fillfactor = 50);
CREATE INDEX grants_by_tenant ON grants (tenant);

CREATE TABLE sandboxes (
    id text PRIMARY KEY,
    tenant text NOT NULL,
    state text NOT NULL CHECK (state IN ('creating', 'running', 'parked', 'restoring', 'lost')),
    node text REFERENCES nodes,
    token bigint,
    created timestamptz,
    -- JSON, as the API shows it.
    description text,
    -- While it is parked: the JSON that restores it, the key of its files, and how long it may stay.
    record text,
    archive text,
    idle_timeout interval,
    last_snapshot text,
    -- When it was parked or lost.
    since timestamptz
);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant, state);
CREATE INDEX sandboxes_by_node ON sandboxes (node);

-- What the store holds. A row comes before its object and goes after it, and no key is used twice.
CREATE TABLE objects (
    key text PRIMARY KEY,
    tenant text NOT NULL,
    kind text NOT NULL CHECK (kind IN ('snapshots', 'parked', 'blobs')),
    id text COLLATE "C" NOT NULL,
    state text NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'ready', 'deleting')),
    node text REFERENCES nodes,
    token bigint,
    bytes bigint NOT NULL,
    sha256 text,
    created timestamptz NOT NULL,
    delete_after timestamptz
);
CREATE UNIQUE INDEX objects_by_id ON objects (tenant, kind, id) WHERE state = 'ready';
CREATE INDEX objects_by_node ON objects (node) WHERE node IS NOT NULL;
CREATE INDEX objects_to_delete ON objects (delete_after) WHERE delete_after IS NOT NULL;

CREATE TABLE jobs (
    id text PRIMARY KEY,
    tenant text NOT NULL,
    -- About its time in microseconds, and above that of the tenant's earlier jobs.
    sequence bigint NOT NULL,
    kind text NOT NULL,
    idempotency_key text,
    request_sha256 bytea NOT NULL,
    key_name text,
    request_id text NOT NULL,
    state text NOT NULL DEFAULT 'queued',
    -- Once the job has ended, the node that sends its callback.
    node text REFERENCES nodes ON DELETE SET NULL,
    token bigint,
    attempts bigint NOT NULL DEFAULT 0,
    max_attempts bigint NOT NULL,
    needs_callback boolean NOT NULL,
    created timestamptz NOT NULL DEFAULT clock_timestamp(),
    ended timestamptz,
    expires timestamptz,
    bytes bigint NOT NULL,
    request bytea NOT NULL,
    result bytea,
    UNIQUE (tenant, sequence)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE UNIQUE INDEX jobs_by_idempotency_key ON jobs (tenant, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX jobs_by_state ON jobs (tenant, state, sequence);
CREATE INDEX jobs_by_node ON jobs (node) WHERE node IS NOT NULL;
CREATE INDEX jobs_by_expiry ON jobs (expires) WHERE expires IS NOT NULL;
CREATE INDEX jobs_to_call_back ON jobs (ended) WHERE needs_callback AND node IS NULL AND ended IS NOT NULL;

-- What `stockade cluster import` has brought in, so that doing it again adds nothing and brings nothing back.
CREATE TABLE imported (item text PRIMARY KEY);

CREATE FUNCTION count_job() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tenants SET
        queued_jobs = queued_jobs + ((new.state = 'queued') IS TRUE)::int - ((old.state = 'queued') IS TRUE)::int,
        running_jobs = running_jobs + ((new.state = 'running') IS TRUE)::int - ((old.state = 'running') IS TRUE)::int,
        job_bytes = job_bytes + coalesce(new.bytes, 0) - coalesce(old.bytes, 0)
    WHERE name = coalesce(new.tenant, old.tenant);
    RETURN NULL;
END $$;
CREATE TRIGGER count_job AFTER INSERT OR DELETE OR UPDATE OF state, bytes ON jobs FOR EACH ROW EXECUTE FUNCTION count_job();

-- The smallest blob counts as 4 KiB, as it does on one host.
CREATE FUNCTION count_object() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    change int := (new.state <> 'deleting')::int - ((old.state <> 'deleting') IS TRUE)::int;
BEGIN
    IF change <> 0 AND new.kind = 'snapshots' THEN
        UPDATE tenants SET snapshots = snapshots + change, snapshot_bytes = snapshot_bytes + change * new.bytes
        WHERE name = new.tenant;
    ELSIF change <> 0 AND new.kind = 'blobs' THEN
        UPDATE tenants SET blob_bytes = blob_bytes + change * greatest(new.bytes, 4096) WHERE name = new.tenant;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER count_object AFTER INSERT OR UPDATE OF state ON objects FOR EACH ROW EXECUTE FUNCTION count_object();

-- A parked sandbox's files go when it has been restored or deleted.
CREATE FUNCTION drop_archive() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE objects SET state = 'deleting', delete_after = clock_timestamp()
    WHERE key = old.archive AND key IS DISTINCT FROM new.archive;
    RETURN NULL;
END $$;
CREATE TRIGGER drop_archive AFTER DELETE OR UPDATE OF archive ON sandboxes
FOR EACH ROW WHEN (old.archive IS NOT NULL) EXECUTE FUNCTION drop_archive();

-- For a change that a crash of the database may undo without harm.
CREATE FUNCTION commit_without_waiting() RETURNS text LANGUAGE sql AS $$
    SELECT set_config('synchronous_commit', 'off', true)
$$;

-- The timeout keeps the statements that nodes have given up on from piling up.
CREATE FUNCTION lock_tenant(_name text) RETURNS tenants LANGUAGE plpgsql SET lock_timeout = '10s' AS $$
DECLARE
    locked tenants;
BEGIN
    INSERT INTO tenants (name) VALUES (_name) ON CONFLICT DO NOTHING;
    SELECT * INTO locked FROM tenants WHERE name = _name FOR UPDATE;
    RETURN locked;
END $$;

-- Returns the address of a live node whose secret or store is another, in which case this one has not joined.
CREATE FUNCTION join_cluster(_id text, _address text, _release text, _cluster_hash text, _setup_hash text, _lease interval)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    other text;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('stockade nodes'), 0);
    SELECT address INTO other FROM nodes WHERE cluster_hash <> _cluster_hash AND lease_until > clock_timestamp() LIMIT 1;
    IF other IS NULL THEN
        INSERT INTO nodes (id, address, release, cluster_hash, setup_hash, lease, lease_until)
        VALUES (_id, _address, _release, _cluster_hash, _setup_hash, _lease, clock_timestamp() + _lease)
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN other;
END $$;

-- Returns false if the node has been removed.
CREATE FUNCTION renew_lease(
    _id text, _is_draining boolean, _free_commands bigint, _free_memory bigint, _sandboxes bigint, _max_sandboxes bigint,
    _utilization double precision, _images bigint[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- After a crash of the database, nobody is removed for a whole lease.
    PERFORM commit_without_waiting();
    UPDATE nodes SET
        lease_until = clock_timestamp() + lease, is_draining = _is_draining, free_commands = _free_commands,
        free_memory = _free_memory, sandboxes = _sandboxes, max_sandboxes = _max_sandboxes, utilization = _utilization,
        images = _images
    WHERE id = _id;
    RETURN found;
END $$;

-- Frees the node's rows whose tokens are at most _last and are not among _held.
CREATE FUNCTION release_tokens(_node text, _last bigint, _held bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE jobs SET state = 'queued', node = NULL
    WHERE node = _node AND state = 'running' AND token <= _last AND token <> ALL (_held);
    DELETE FROM sandboxes WHERE node = _node AND state = 'creating' AND token <= _last AND token <> ALL (_held);
    -- Nothing has run in one that was being restored, so its saved files are still the newest.
    UPDATE sandboxes SET state = CASE state WHEN 'restoring' THEN 'parked' ELSE 'lost' END, node = NULL, since = clock_timestamp()
    WHERE node = _node AND token <= _last AND token <> ALL (_held);
    -- The upload may still be on its way.
    UPDATE objects SET state = 'deleting', node = NULL, delete_after = clock_timestamp() + interval '1 hour'
    WHERE node = _node AND token <= _last AND token <> ALL (_held);
END $$;

CREATE FUNCTION remove_node(_id text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM nodes WHERE id = _id FOR UPDATE;
    -- The job may be what stopped the node, so it gets three more attempts at most.
    UPDATE jobs SET max_attempts = least(max_attempts, attempts + 3) WHERE node = _id AND state = 'running';
    PERFORM release_tokens(_id, 9223372036854775807, '{}');
    DELETE FROM nodes WHERE id = _id;
END $$;

-- Removes what has expired, and returns the addresses of the nodes among that. The caller has been in touch with the
-- database for _in_touch. What had less time than that to show itself stays, since the database may have been down.
CREATE FUNCTION remove_expired(_in_touch interval) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    lapsed record;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('stockade expiry'), 0) THEN
        RETURN;
    END IF;
    FOR lapsed IN SELECT id, address FROM nodes WHERE lease_until < moment AND lease <= _in_touch FOR UPDATE SKIP LOCKED LOOP
        PERFORM remove_node(lapsed.id);
        RETURN NEXT lapsed.address;
    END LOOP;
    DELETE FROM sandboxes WHERE node IS NULL AND CASE state
        WHEN 'lost' THEN since < moment - interval '1 day'
        WHEN 'parked' THEN since + idle_timeout < moment AND idle_timeout <= _in_touch
    END;
    DELETE FROM jobs WHERE id IN (SELECT id FROM jobs WHERE expires <= moment LIMIT 2000 FOR UPDATE SKIP LOCKED);
    DELETE FROM grants WHERE commands = 0 AND memory = 0 AND written < moment - interval '5 minutes';
END $$;

-- Sets a node's grant to as much of what it wants as the others leave, and never less than what it keeps. Also returns
-- what the others leave, and how many of them serve the tenant.
CREATE FUNCTION set_grant(
    _node text, _account bigint, _tenant text, _version bigint, _kept bigint[], _wanted bigint[], _caps bigint[],
    OUT granted bigint[], OUT room bigint[], OUT other_nodes bigint
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM commit_without_waiting();
    -- Not the tenant's row, whose holder may be waiting for its commit.
    PERFORM pg_advisory_xact_lock(hashtext('stockade grants'), hashtext(_tenant));
    SELECT
        ARRAY[greatest(0, _caps[1] - coalesce(sum(commands), 0)), greatest(0, _caps[2] - coalesce(sum(memory), 0))],
        count(*) FILTER (WHERE written > clock_timestamp() - interval '5 seconds')
    INTO room, other_nodes FROM grants WHERE tenant = _tenant AND (node, account) <> (_node, _account);
    granted := ARRAY[greatest(_kept[1], least(_wanted[1], room[1])), greatest(_kept[2], least(_wanted[2], room[2]))];
    INSERT INTO grants AS old_grant VALUES (_node, _account, _tenant, _version, granted[1], granted[2], clock_timestamp())
    ON CONFLICT (node, account) DO UPDATE
    SET version = _version, commands = granted[1], memory = granted[2], written = excluded.written
    WHERE old_grant.version < _version;
END $$;

-- Returns false if the tenant is at its cap.
CREATE FUNCTION reserve_sandbox(_id text, _node text, _token bigint, _tenant text, _cap bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- The client is answered only after a later commit, which fails if this one was undone.
    PERFORM commit_without_waiting();
    PERFORM lock_tenant(_tenant);
    INSERT INTO sandboxes (id, tenant, state, node, token) SELECT _id, _tenant, 'creating', _node, _token
    WHERE (SELECT count(*) FROM sandboxes WHERE tenant = _tenant AND state <> 'lost') < _cap;
    RETURN found;
END $$;

-- Returns false if the tenant has no room for it.
CREATE FUNCTION begin_object(
    _key text, _node text, _token bigint, _tenant text, _kind text, _id text, _bytes bigint, _created timestamptz,
    _max_bytes bigint, _max_count bigint
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    used tenants := lock_tenant(_tenant);
BEGIN
    INSERT INTO objects (key, node, token, tenant, kind, id, bytes, created)
    SELECT _key, _node, _token, _tenant, _kind, _id, _bytes, _created WHERE CASE _kind
        WHEN 'snapshots' THEN used.snapshot_bytes + _bytes <= _max_bytes AND used.snapshots < _max_count
        WHEN 'blobs' THEN used.blob_bytes + greatest(_bytes, 4096) <= _max_bytes
        ELSE true
    END;
    RETURN found;
END $$;

-- Returns false if the node has lost the row. A blob that another node has stored meanwhile is kept once.
CREATE FUNCTION finish_object(_key text, _node text, _token bigint, _sha256 text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE objects SET state = 'ready', node = NULL, sha256 = _sha256 WHERE key = _key AND node = _node AND token = _token;
    RETURN found;
EXCEPTION WHEN unique_violation THEN
    UPDATE objects SET state = 'deleting', node = NULL, delete_after = clock_timestamp() WHERE key = _key;
    RETURN true;
END $$;

-- Returns false if the node has lost the sandbox. It can be repeated, for an answer that did not arrive.
CREATE FUNCTION park_sandbox(
    _id text, _node text, _token bigint, _description text, _record text, _idle_timeout interval,
    _archive text, _archive_token bigint, _sha256 text
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sandboxes SET
        state = 'parked', node = NULL, description = _description, record = _record, archive = _archive,
        idle_timeout = _idle_timeout, since = clock_timestamp()
    WHERE id = _id AND node = _node AND token = _token;
    IF NOT found THEN
        RETURN EXISTS (SELECT FROM sandboxes WHERE id = _id AND state <> 'lost');
    END IF;
    IF _archive IS NOT NULL AND NOT finish_object(_archive, _node, _archive_token, _sha256) THEN
        RAISE 'the upload of sandbox % was given up', _id;
    END IF;
    RETURN true;
END $$;

-- Adds all or none. Each row has a job, or else the only row has a refusal.
CREATE FUNCTION add_jobs(
    _tenant text, _max_queued bigint, _max_bytes bigint, _ids text[], _kinds text[], _idempotency_keys text[],
    _key_names text[], _request_ids text[], _max_attempts bigint[], _need_callbacks boolean[], _requests bytea[]
) RETURNS TABLE (refusal text, job jobs) LANGUAGE plpgsql AS $$
DECLARE
    used tenants := lock_tenant(_tenant);
    next_sequence bigint := greatest(
        (extract(epoch FROM clock_timestamp()) * 1e6)::bigint, (SELECT max(sequence) + 1 FROM jobs WHERE tenant = _tenant)
    );
    -- What a job's row takes beside its request and its result.
    row_bytes constant int := 1024;
BEGIN
    FOR i IN 1..cardinality(_ids) LOOP
        job := (SELECT jobs FROM jobs WHERE tenant = _tenant AND idempotency_key = _idempotency_keys[i]);
        IF job.id IS NOT NULL THEN
            refusal := CASE WHEN (job.kind, job.request_sha256) <> (_kinds[i], sha256(_requests[i])) THEN 'key_is_taken' END;
            _ids[i] := job.id;
        ELSE
            used.queued_jobs := used.queued_jobs + 1;
            used.job_bytes := used.job_bytes + length(_requests[i]) + row_bytes;
            refusal := CASE
                WHEN used.queued_jobs > _max_queued THEN 'queue_is_full' WHEN used.job_bytes > _max_bytes THEN 'over_bytes'
            END;
        END IF;
        IF refusal IS NOT NULL THEN
            RETURN NEXT;
            RETURN;
        END IF;
    END LOOP;
    FOR i IN 1..cardinality(_ids) LOOP
        -- Not ON CONFLICT, which would wait for a change to the earlier job while that waits for the tenant's row.
        INSERT INTO jobs (
            id, tenant, sequence, kind, idempotency_key, request_sha256, key_name, request_id, max_attempts, needs_callback,
            bytes, request
        ) SELECT
            _ids[i], _tenant, next_sequence + i - 1, _kinds[i], _idempotency_keys[i], sha256(_requests[i]), _key_names[i],
            _request_ids[i], _max_attempts[i], _need_callbacks[i], length(_requests[i]) + row_bytes, _requests[i]
        WHERE NOT EXISTS (SELECT FROM jobs WHERE id = _ids[i]);
        job := (SELECT jobs FROM jobs WHERE id = _ids[i]);
        RETURN NEXT;
    END LOOP;
END $$;

-- Starts an attempt at the tenant's oldest queued job, unless it has _max_running already.
CREATE FUNCTION claim_job(_node text, _token bigint, _tenant text, _max_running bigint)
RETURNS TABLE (stored_bytes bigint, job jobs) LANGUAGE plpgsql AS $$
DECLARE
    used tenants := lock_tenant(_tenant);
    claimed jobs;
BEGIN
    UPDATE jobs SET state = 'running', node = _node, token = _token, attempts = attempts + 1
    WHERE used.running_jobs < _max_running AND id = (
        SELECT id FROM jobs WHERE tenant = _tenant AND state = 'queued' ORDER BY sequence LIMIT 1 FOR UPDATE SKIP LOCKED
    ) RETURNING * INTO claimed;
    -- A claim that a crash undoes costs one more run, which only a job that may run once cannot afford.
    IF claimed.max_attempts IS DISTINCT FROM 1 THEN
        PERFORM commit_without_waiting();
    END IF;
    IF claimed.id IS NOT NULL THEN
        UPDATE tenants SET last_claim = clock_timestamp() WHERE name = _tenant;
        RETURN QUERY SELECT used.job_bytes, claimed;
    END IF;
END $$;

-- Returns false, and changes nothing, unless this is still the job's running attempt.
CREATE FUNCTION end_job(_id text, _node text, _token bigint, _state text, _result bytea, _retention interval)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE jobs SET
        state = _state, result = _result, bytes = bytes + length(_result), node = CASE WHEN needs_callback THEN node END,
        ended = clock_timestamp(), expires = clock_timestamp() + _retention, attempts = least(attempts, max_attempts)
    WHERE id = _id AND node = _node AND token = _token AND state = 'running';
    -- If the first answer was lost, the node still has to send the callback.
    RETURN found OR EXISTS (SELECT FROM jobs WHERE (id, node, token) = (_id, _node, _token) AND ended IS NOT NULL);
END $$;
