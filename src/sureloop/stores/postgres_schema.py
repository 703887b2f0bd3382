"""The tables, and the functions that change them.

Every change is one statement with no transaction around it. So a client that freezes or vanishes
holds no lock, and can never keep another from taking its runs over.
"""

from sureloop.events import FORMAT

_OBJECTS = f"""
CREATE TABLE sureloop.format AS SELECT {FORMAT} AS version;

CREATE TABLE sureloop.runs (
    n bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text COLLATE "C" NOT NULL UNIQUE,
    seq integer NOT NULL, agent text NOT NULL, user_id text, conversation text, parent text,
    created float8 NOT NULL, status text NOT NULL, pending integer NOT NULL, due float8,
    summary text NOT NULL
) WITH (fillfactor = 70);
CREATE INDEX ON sureloop.runs (status, n);
CREATE INDEX ON sureloop.runs (agent, n);
CREATE INDEX ON sureloop.runs (created);
CREATE INDEX ON sureloop.runs (user_id, n) WHERE user_id IS NOT NULL;
CREATE INDEX ON sureloop.runs (conversation, n) WHERE conversation IS NOT NULL;
CREATE INDEX ON sureloop.runs (n) WHERE pending > 0;
CREATE INDEX ON sureloop.runs (due) WHERE due IS NOT NULL;

CREATE TABLE sureloop.events (run bigint, seq integer, data text NOT NULL, PRIMARY KEY (run, seq));
CREATE TABLE sureloop.claims (
    key text COLLATE "C" PRIMARY KEY, token text NOT NULL, expires timestamptz NOT NULL);
CREATE TABLE sureloop.records (
    shelf text COLLATE "C", key text COLLATE "C", value text NOT NULL, PRIMARY KEY (shelf, key));

CREATE TYPE sureloop.addition AS (
    id text, seq integer, rows text[], key text, token text,
    agent text, user_id text, conversation text, parent text, created float8,
    status text, pending integer, due float8, summary text);

-- True if appended, false if the position is not the next one, and null if the claim is lost.
CREATE FUNCTION sureloop.append(a sureloop.addition) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    last integer := a.seq + cardinality(a.rows) - 1;
    run bigint;
BEGIN
    IF a.key IS NOT NULL THEN  -- The lock makes a takeover wait, and then see this append.
        PERFORM FROM sureloop.claims
        WHERE key = a.key AND token = a.token AND expires > clock_timestamp() FOR KEY SHARE;
        IF NOT FOUND THEN RETURN NULL; END IF;
    END IF;
    IF a.seq = 1 THEN
        INSERT INTO sureloop.runs VALUES (
            DEFAULT, a.id, last, a.agent, a.user_id, a.conversation, a.parent, a.created,
            a.status, a.pending, a.due, a.summary)
        ON CONFLICT DO NOTHING RETURNING n INTO run;
    ELSIF a.summary IS NULL THEN
        UPDATE sureloop.runs SET seq = last WHERE id = a.id AND seq = a.seq - 1
        RETURNING n INTO run;
    ELSE
        UPDATE sureloop.runs
        SET seq = last, status = a.status, pending = a.pending, due = a.due, summary = a.summary
        WHERE id = a.id AND seq = a.seq - 1 RETURNING n INTO run;
    END IF;
    IF NOT FOUND THEN RETURN false; END IF;
    INSERT INTO sureloop.events
    SELECT run, a.seq + i - 1, data FROM unnest(a.rows) WITH ORDINALITY AS given (data, i);
    RETURN true;
END $$;

-- Hold a key for so many seconds, or with 0 let it go. If another holds it, its seconds left.
CREATE FUNCTION sureloop.lease(wanted text, mine text, seconds float8) RETURNS float8
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM sureloop.claims
    WHERE key = wanted AND (token = mine OR expires <= clock_timestamp());
    IF seconds = 0 THEN RETURN NULL; END IF;
    INSERT INTO sureloop.claims VALUES (wanted, mine, clock_timestamp() + seconds * interval '1 s')
    ON CONFLICT DO NOTHING;
    IF FOUND THEN RETURN NULL; END IF;
    RETURN greatest(0, (
        SELECT extract(epoch FROM expires - clock_timestamp()) FROM sureloop.claims
        WHERE key = wanted));
END $$;

-- Two statements, so that the second sees an append that the first had to wait for.
CREATE FUNCTION sureloop.erase(run_id text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    gone bigint;
BEGIN
    DELETE FROM sureloop.runs WHERE id = run_id RETURNING n INTO gone;
    DELETE FROM sureloop.events WHERE run = gone;
END $$;
"""

_EXISTS = "EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('sureloop', 'format'))"

SETTINGS = """
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off';
SET enable_seqscan = off;  -- Or a plan made while a table was small would outlive that.
SET jit = off
"""

# A role that may not create anything can still use a schema that is there.
CREATE = f"""
DO $prepare$ BEGIN
    IF {_EXISTS} THEN RETURN; END IF;
    PERFORM pg_advisory_xact_lock({int.from_bytes(b"Sureloop")});
    IF {_EXISTS} THEN RETURN; END IF;
    IF to_regnamespace('sureloop') IS NULL THEN CREATE SCHEMA sureloop; END IF;
    {_OBJECTS}
END $prepare$
"""

# Each of these three takes a list, and gives one row for each item, in order.
APPEND = "SELECT sureloop.append(a) FROM unnest($1::sureloop.addition[]) AS a"
LEASE = """
SELECT sureloop.lease(key, token, seconds)
FROM unnest($1::text[], $2::text[], $3::float8[]) AS given (key, token, seconds)
"""
READ = """
SELECT ARRAY(
    SELECT data FROM sureloop.events
    WHERE run = (SELECT n FROM sureloop.runs WHERE id = given.id) AND seq > since ORDER BY seq)
FROM unnest($1::text[], $2::bigint[]) AS given (id, since)
"""

# It waits for no lock: a locked claim is being let go or taken over.
RENEW = """
UPDATE sureloop.claims SET expires = clock_timestamp() + $3 * interval '1 s'
WHERE key = ANY (ARRAY(
    SELECT key FROM sureloop.claims JOIN unnest($1::text[], $2::text[]) AS mine (key, token)
    USING (key, token) WHERE expires > clock_timestamp()
    FOR NO KEY UPDATE OF claims SKIP LOCKED))
RETURNING token
"""
