SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA sureloop;
CREATE TYPE sureloop.addition AS (
	id text,
	seq integer,
	rows text[],
	key text,
	token text,
	agent text,
	user_id text,
	conversation text,
	parent text,
	created double precision,
	status text,
	pending integer,
	due double precision,
	summary text
);
CREATE FUNCTION sureloop.append(a sureloop.addition) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION sureloop.erase(run_id text) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    gone bigint;
BEGIN
    DELETE FROM sureloop.runs WHERE id = run_id RETURNING n INTO gone;
    DELETE FROM sureloop.events WHERE run = gone;
END $$;
CREATE FUNCTION sureloop.lease(wanted text, mine text, seconds double precision) RETURNS double precision
    LANGUAGE plpgsql
    AS $$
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
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE sureloop.claims (
    key text NOT NULL COLLATE pg_catalog."C",
    token text NOT NULL,
    expires timestamp with time zone NOT NULL
);
CREATE TABLE sureloop.events (
    run bigint NOT NULL,
    seq integer NOT NULL,
    data text NOT NULL
);
CREATE TABLE sureloop.format (
    version integer
);
CREATE TABLE sureloop.records (
    shelf text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    value text NOT NULL
);
CREATE TABLE sureloop.runs (
    n bigint NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    seq integer NOT NULL,
    agent text NOT NULL,
    user_id text,
    conversation text,
    parent text,
    created double precision NOT NULL,
    status text NOT NULL,
    pending integer NOT NULL,
    due double precision,
    summary text NOT NULL
)
WITH (fillfactor='70');
ALTER TABLE sureloop.runs ALTER COLUMN n ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME sureloop.runs_n_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
INSERT INTO sureloop.events VALUES (1, 1, '{"type":"Started","at":1798897016.3472133,"agent":"clerk","text":"Pay now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now the plumber","limits":{"steps":25,"seconds":600,"tokens":null,"cost_usd":null,"invalid_replies":3,"repeats":3,"approval_seconds":10000000000.0},"user":"ann","conversation":"talk","depth":0,"origin":{}}');
INSERT INTO sureloop.events VALUES (1, 2, '{"type":"Configured","at":1798897016.347257,"elapsed":0,"instructions":"","tools":[{"name":"pay","description":"Pay.","parameters":{"additionalProperties":false,"properties":{"cents":{"type":"integer"}},"required":["cents"],"type":"object"}}]}');
INSERT INTO sureloop.events VALUES (1, 3, '{"type":"Replied","at":1798897016.3733637,"elapsed":0.0005,"reply":{"text":"","calls":[{"tool":"pay","arguments":"{\"cents\":5}","provider_id":"","id":"c54nqctwq"}],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0.0,"cache_read_tokens":0,"cache_write_tokens":0},"model":"planner","refusal":false},"seconds":0.0004}');
INSERT INTO sureloop.events VALUES (1, 4, '{"type":"Admitted","at":1798897016.3736222,"elapsed":0.0008,"call":"c54nqctwq","tool":"pay","args":{"cents":5},"effect":"write","key":"09fb44d2e756a9d727f393469440ecc8","marks":["4d1194670da779375fafe282"],"expires_at":11798897016.373606}');
INSERT INTO sureloop.events VALUES (1, 5, '{"type":"Decided","at":1798897016.4762542,"call":"c54nqctwq","tool":"pay","decision":"approved","by":"bob"}');
INSERT INTO sureloop.events VALUES (1, 6, '{"type":"Resumed","at":1798897016.5465772,"elapsed":0.0009,"limits":{}}');
INSERT INTO sureloop.events VALUES (1, 7, '{"type":"Attempted","at":1798897016.5547733,"elapsed":0.0091,"call":"c54nqctwq","tool":"pay","attempt":1,"effect":"write"}');
INSERT INTO sureloop.events VALUES (1, 8, '{"type":"Finished","at":1798897016.5705373,"elapsed":0.0248,"call":"c54nqctwq","tool":"pay","outcome":"ok","result":"Paid.","effect":"write","landed":true}');
INSERT INTO sureloop.events VALUES (1, 9, '{"type":"Replied","at":1798897016.5824769,"elapsed":0.0368,"reply":{"text":"Done","calls":[],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0.0,"cache_read_tokens":0,"cache_write_tokens":0},"model":"planner","refusal":false},"seconds":0.0023}');
INSERT INTO sureloop.events VALUES (1, 10, '{"type":"Answered","at":1798897016.5825617,"elapsed":0.0369,"output":"Done"}');
INSERT INTO sureloop.events VALUES (2, 1, '{"type":"Started","at":1798897016.6223354,"agent":"shop","text":"Pay\u0000","limits":{"steps":25,"seconds":600,"tokens":null,"cost_usd":null,"invalid_replies":3,"repeats":3,"approval_seconds":10000000000.0},"depth":0,"origin":{}}');
INSERT INTO sureloop.events VALUES (2, 2, '{"type":"Configured","at":1798897016.6223822,"elapsed":0,"instructions":"","tools":[{"name":"clerk","description":"Pays.","parameters":{"additionalProperties":false,"properties":{"request":{"description":"The whole task, with all that it needs.","minLength":1,"type":"string"}},"required":["request"],"type":"object"}}]}');
INSERT INTO sureloop.events VALUES (2, 3, '{"type":"Replied","at":1798897016.6368325,"elapsed":0.0013,"reply":{"text":"","calls":[{"tool":"clerk","arguments":"{\"request\":\"Pay\"}","provider_id":"","id":"nrrqzqu5m"}],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0.0,"cache_read_tokens":0,"cache_write_tokens":0},"model":"planner","refusal":false},"seconds":0.0012}');
INSERT INTO sureloop.events VALUES (2, 4, '{"type":"Admitted","at":1798897016.6370654,"elapsed":0.0016,"call":"nrrqzqu5m","tool":"clerk","args":{"request":"Pay"},"effect":"idempotent","key":"4c30a700ad087e9850e2776d55113b89","marks":["85c2c6df97592021cfb833ad"],"child":"4c30a700ad087e98"}');
INSERT INTO sureloop.events VALUES (2, 5, '{"type":"Attempted","at":1798897016.6424012,"elapsed":0.0069,"call":"nrrqzqu5m","tool":"clerk","attempt":1,"effect":"idempotent"}');
INSERT INTO sureloop.events VALUES (3, 1, '{"type":"Started","at":1798897016.6681128,"agent":"clerk","text":"Pay","limits":{"steps":25,"seconds":599.980638004,"tokens":null,"cost_usd":null,"invalid_replies":3,"repeats":3,"approval_seconds":10000000000.0},"parent":"parent","parent_call":"nrrqzqu5m","depth":1,"origin":{}}');
INSERT INTO sureloop.events VALUES (3, 2, '{"type":"Configured","at":1798897016.668185,"elapsed":0,"instructions":"","tools":[{"name":"pay","description":"Pay.","parameters":{"additionalProperties":false,"properties":{"cents":{"type":"integer"}},"required":["cents"],"type":"object"}}]}');
INSERT INTO sureloop.events VALUES (3, 3, '{"type":"Replied","at":1798897016.6868205,"elapsed":0.0022,"reply":{"text":"","calls":[{"tool":"pay","arguments":"{\"cents\":5}","provider_id":"","id":"s2ghu26d8"}],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0.0,"cache_read_tokens":0,"cache_write_tokens":0},"model":"planner","refusal":false},"seconds":0.0021}');
INSERT INTO sureloop.events VALUES (3, 4, '{"type":"Admitted","at":1798897016.6914127,"elapsed":0.0068,"call":"s2ghu26d8","tool":"pay","args":{"cents":5},"effect":"write","key":"2011d6ff4b32723bc807fbadd4f064af","marks":["4d1194670da779375fafe282"],"expires_at":11798897016.691397}');
INSERT INTO sureloop.events VALUES (2, 6, '{"type":"Delegated","at":1798897016.6961448,"elapsed":0.0606,"call":"nrrqzqu5m","tool":"clerk","child_seq":4,"status":"waiting","pending":[{"id":"s2ghu26d8","run_id":"4c30a700ad087e98","kind":"approval","tool":"pay","args":{"cents":5},"expires_at":11798897016.691397}],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0,"cache_read_tokens":0,"cache_write_tokens":0}}');
INSERT INTO sureloop.events VALUES (4, 1, '{"type":"Started","at":1798897016.722052,"agent":"clerk","text":"Pay","limits":{"steps":25,"seconds":600,"tokens":null,"cost_usd":null,"invalid_replies":3,"repeats":3,"approval_seconds":10000000000.0},"depth":0,"origin":{}}');
INSERT INTO sureloop.events VALUES (5, 1, '{"type":"Started","at":1798897016.7680535,"agent":"eval:desk:shop","text":"Pay","limits":{"steps":25,"seconds":600,"tokens":null,"cost_usd":null,"invalid_replies":3,"repeats":3,"approval_seconds":10000000000.0},"conversation":"eval 28fcfd0ffde1 81fbc0a96568","depth":0,"origin":{}}');
INSERT INTO sureloop.events VALUES (5, 2, '{"type":"Configured","at":1798897016.7680943,"elapsed":0,"instructions":"","tools":[{"name":"clerk","description":"Pays.","parameters":{"additionalProperties":false,"properties":{"request":{"description":"The whole task, with all that it needs.","minLength":1,"type":"string"}},"required":["request"],"type":"object"}}]}');
INSERT INTO sureloop.events VALUES (5, 3, '{"type":"Replied","at":1798897016.7785547,"elapsed":0.0012,"reply":{"text":"","calls":[{"tool":"clerk","arguments":"{\"request\":\"Pay\"}","provider_id":"","id":"262b56wwq"}],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0.0,"cache_read_tokens":0,"cache_write_tokens":0},"model":"planner","refusal":false},"seconds":0.0011}');
INSERT INTO sureloop.events VALUES (5, 4, '{"type":"Admitted","at":1798897016.7787507,"elapsed":0.0014,"call":"262b56wwq","tool":"clerk","args":{"request":"Pay"},"effect":"idempotent","key":"d16b3ca6c1a2c24df53ec9babf4eac35","marks":["85c2c6df97592021cfb833ad"],"child":"d16b3ca6c1a2c24d"}');
INSERT INTO sureloop.events VALUES (5, 5, '{"type":"Attempted","at":1798897016.7840128,"elapsed":0.0066,"call":"262b56wwq","tool":"clerk","attempt":1,"effect":"idempotent"}');
INSERT INTO sureloop.events VALUES (6, 1, '{"type":"Started","at":1798897016.7903612,"agent":"clerk","text":"Pay","limits":{"steps":25,"seconds":599.9906771479996,"tokens":null,"cost_usd":null,"invalid_replies":3,"repeats":3,"approval_seconds":10000000000.0},"parent":"38cade1dacdb8589","parent_call":"262b56wwq","depth":1,"origin":{}}');
INSERT INTO sureloop.events VALUES (6, 2, '{"type":"Configured","at":1798897016.790455,"elapsed":0,"instructions":"","tools":[{"name":"pay","description":"Pay.","parameters":{"additionalProperties":false,"properties":{"cents":{"type":"integer"}},"required":["cents"],"type":"object"}}]}');
INSERT INTO sureloop.events VALUES (6, 3, '{"type":"Replied","at":1798897016.8012784,"elapsed":0.0005,"reply":{"text":"","calls":[{"tool":"pay","arguments":"{\"cents\":5}","provider_id":"","id":"gsu722yiq"}],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0.0,"cache_read_tokens":0,"cache_write_tokens":0},"model":"planner","refusal":false},"seconds":0.0004}');
INSERT INTO sureloop.events VALUES (6, 4, '{"type":"Admitted","at":1798897016.8038213,"elapsed":0.003,"call":"gsu722yiq","tool":"pay","args":{"cents":5},"effect":"write","key":"972fdb2f90e4cac1ad871da3282cace1","marks":["4d1194670da779375fafe282"],"expires_at":11798897016.803804}');
INSERT INTO sureloop.events VALUES (5, 6, '{"type":"Delegated","at":1798897016.8112297,"elapsed":0.0339,"call":"262b56wwq","tool":"clerk","child_seq":4,"status":"waiting","pending":[{"id":"gsu722yiq","run_id":"d16b3ca6c1a2c24d","kind":"approval","tool":"pay","args":{"cents":5},"expires_at":11798897016.803804}],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0,"cache_read_tokens":0,"cache_write_tokens":0}}');
INSERT INTO sureloop.events VALUES (6, 5, '{"type":"Decided","at":1798897016.8405144,"call":"gsu722yiq","tool":"pay","decision":"approved","by":"eval"}');
INSERT INTO sureloop.events VALUES (5, 7, '{"type":"Delegated","at":1798897016.8502488,"call":"262b56wwq","tool":"clerk","child_seq":5,"status":"running","pending":[],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0,"cache_read_tokens":0,"cache_write_tokens":0}}');
INSERT INTO sureloop.events VALUES (5, 8, '{"type":"Resumed","at":1798897016.8713367,"elapsed":0.034,"limits":{}}');
INSERT INTO sureloop.events VALUES (6, 6, '{"type":"Resumed","at":1798897016.8849733,"elapsed":0.0031,"limits":{"seconds":599.9637515710001,"tokens":null,"cost_usd":null,"approval_seconds":10000000000.0}}');
INSERT INTO sureloop.events VALUES (6, 7, '{"type":"Attempted","at":1798897016.8964252,"elapsed":0.0145,"call":"gsu722yiq","tool":"pay","attempt":1,"effect":"write"}');
INSERT INTO sureloop.events VALUES (6, 8, '{"type":"Finished","at":1798897016.8987515,"elapsed":0.0168,"call":"gsu722yiq","tool":"pay","outcome":"ok","result":"Paid.","effect":"write","landed":true}');
INSERT INTO sureloop.events VALUES (6, 9, '{"type":"Replied","at":1798897016.9065945,"elapsed":0.0247,"reply":{"text":"Done","calls":[],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0.0,"cache_read_tokens":0,"cache_write_tokens":0},"model":"planner","refusal":false},"seconds":0.0044}');
INSERT INTO sureloop.events VALUES (6, 10, '{"type":"Answered","at":1798897016.9066966,"elapsed":0.0248,"output":"Done"}');
INSERT INTO sureloop.events VALUES (5, 9, '{"type":"Delegated","at":1798897016.9111922,"elapsed":0.0738,"call":"262b56wwq","tool":"clerk","child_seq":10,"status":"done","pending":[],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0,"cache_read_tokens":0,"cache_write_tokens":0}}');
INSERT INTO sureloop.events VALUES (5, 10, '{"type":"Finished","at":1798897016.9186258,"elapsed":0.0813,"call":"262b56wwq","tool":"clerk","outcome":"ok","result":"Done","effect":"idempotent","landed":true,"blocks":false}');
INSERT INTO sureloop.events VALUES (5, 11, '{"type":"Replied","at":1798897016.9288244,"elapsed":0.0915,"reply":{"text":"Done","calls":[],"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0.0,"cache_read_tokens":0,"cache_write_tokens":0},"model":"planner","refusal":false},"seconds":0.0029}');
INSERT INTO sureloop.events VALUES (5, 12, '{"type":"Answered","at":1798897016.9289072,"elapsed":0.0915,"output":"Done"}');
INSERT INTO sureloop.format VALUES (1);
INSERT INTO sureloop.records VALUES ('evals', '28fcfd0ffde1', '{"id":"28fcfd0ffde1","suite":"desk","created":1798897016.7352417,"variants":{"shop":"planner"},"cases":{"b234ef78":{"request":["Pay"],"tags":[],"expected":null}},"scorers":["task_success","clarity"],"trials_per_case":1,"fingerprint":"9028d75ebb561c03","trials":[]}');
INSERT INTO sureloop.records VALUES ('eval 28fcfd0ffde1', '["shop","b234ef78",1]', '{"variant":"shop","case":"b234ef78","number":1,"runs":["38cade1dacdb8589"],"status":"done","answer":"Done","passed":true,"scores":{"task_success":{"value":1.0,"reason":""},"clarity":{"value":1.0,"reason":""}},"error":null,"steps":2,"invalid_calls":0,"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0,"cache_read_tokens":0,"cache_write_tokens":0},"seconds":0.0915}');
INSERT INTO sureloop.runs OVERRIDING SYSTEM VALUE VALUES (2, 'parent', 6, 'shop', NULL, NULL, NULL, 1798897016.6223354, 'waiting', 1, 11798897016.691397, '{"id":"parent","agent":"shop","user":null,"conversation":null,"parent":null,"text":"Pay\u0000","status":"waiting","reason":"approval","pending":[{"id":"s2ghu26d8","run_id":"4c30a700ad087e98","kind":"approval","tool":"pay","args":{"cents":5},"expires_at":11798897016.691397,"text":null,"duplicate_of":null}],"created":1798897016.6223354,"updated":1798897016.6961448,"due":11798897016.691397,"seq":6,"steps":1,"seconds":0.0606,"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0,"cache_read_tokens":0,"cache_write_tokens":0},"outcomes":{}}');
INSERT INTO sureloop.runs OVERRIDING SYSTEM VALUE VALUES (4, 'queued', 1, 'clerk', NULL, NULL, NULL, 1798897016.722052, 'running', 0, 0, '{"id":"queued","agent":"clerk","user":null,"conversation":null,"parent":null,"text":"Pay","status":"running","reason":null,"pending":[],"created":1798897016.722052,"updated":1798897016.722052,"due":0,"seq":1,"steps":0,"seconds":0.0,"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":null,"cache_read_tokens":0,"cache_write_tokens":0},"outcomes":{}}');
INSERT INTO sureloop.runs OVERRIDING SYSTEM VALUE VALUES (1, 'done', 10, 'clerk', 'ann', 'talk', NULL, 1798897016.3472133, 'done', 0, NULL, '{"id":"done","agent":"clerk","user":"ann","conversation":"talk","parent":null,"text":"Pay now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now now ","status":"done","reason":null,"pending":[],"created":1798897016.3472133,"updated":1798897016.5825617,"due":null,"seq":10,"steps":2,"seconds":0.0369,"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0,"cache_read_tokens":0,"cache_write_tokens":0},"outcomes":{"pay":{"ok":1}}}');
INSERT INTO sureloop.runs OVERRIDING SYSTEM VALUE VALUES (5, '38cade1dacdb8589', 12, 'eval:desk:shop', NULL, 'eval 28fcfd0ffde1 81fbc0a96568', NULL, 1798897016.7680535, 'done', 0, NULL, '{"id":"38cade1dacdb8589","agent":"eval:desk:shop","user":null,"conversation":"eval 28fcfd0ffde1 81fbc0a96568","parent":null,"text":"Pay","status":"done","reason":null,"pending":[],"created":1798897016.7680535,"updated":1798897016.9289072,"due":null,"seq":12,"steps":2,"seconds":0.0915,"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0,"cache_read_tokens":0,"cache_write_tokens":0},"outcomes":{"clerk":{"ok":1}}}');
INSERT INTO sureloop.runs OVERRIDING SYSTEM VALUE VALUES (6, 'd16b3ca6c1a2c24d', 10, 'clerk', NULL, NULL, '38cade1dacdb8589', 1798897016.7903612, 'done', 0, NULL, '{"id":"d16b3ca6c1a2c24d","agent":"clerk","user":null,"conversation":null,"parent":"38cade1dacdb8589","text":"Pay","status":"done","reason":null,"pending":[],"created":1798897016.7903612,"updated":1798897016.9066966,"due":null,"seq":10,"steps":2,"seconds":0.0248,"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0,"cache_read_tokens":0,"cache_write_tokens":0},"outcomes":{"pay":{"ok":1}}}');
INSERT INTO sureloop.runs OVERRIDING SYSTEM VALUE VALUES (3, '4c30a700ad087e98', 4, 'clerk', NULL, NULL, 'parent', 1798897016.6681128, 'waiting', 1, 11798897016.691397, '{"id":"4c30a700ad087e98","agent":"clerk","user":null,"conversation":null,"parent":"parent","text":"Pay","status":"waiting","reason":"approval","pending":[{"id":"s2ghu26d8","run_id":"4c30a700ad087e98","kind":"approval","tool":"pay","args":{"cents":5},"expires_at":11798897016.691397,"text":null,"duplicate_of":null}],"created":1798897016.6681128,"updated":1798897016.6914127,"due":11798897016.691397,"seq":4,"steps":1,"seconds":0.0068,"usage":{"input_tokens":0,"output_tokens":0,"cost_usd":0,"cache_read_tokens":0,"cache_write_tokens":0},"outcomes":{}}');
SELECT pg_catalog.setval('sureloop.runs_n_seq', 6, true);
ALTER TABLE ONLY sureloop.claims
    ADD CONSTRAINT claims_pkey PRIMARY KEY (key);
ALTER TABLE ONLY sureloop.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (run, seq);
ALTER TABLE ONLY sureloop.records
    ADD CONSTRAINT records_pkey PRIMARY KEY (shelf, key);
ALTER TABLE ONLY sureloop.runs
    ADD CONSTRAINT runs_id_key UNIQUE (id);
ALTER TABLE ONLY sureloop.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (n);
CREATE INDEX runs_agent_n_idx ON sureloop.runs USING btree (agent, n);
CREATE INDEX runs_conversation_n_idx ON sureloop.runs USING btree (conversation, n) WHERE (conversation IS NOT NULL);
CREATE INDEX runs_created_idx ON sureloop.runs USING btree (created);
CREATE INDEX runs_due_idx ON sureloop.runs USING btree (due) WHERE (due IS NOT NULL);
CREATE INDEX runs_n_idx ON sureloop.runs USING btree (n) WHERE (pending > 0);
CREATE INDEX runs_status_n_idx ON sureloop.runs USING btree (status, n);
CREATE INDEX runs_user_id_n_idx ON sureloop.runs USING btree (user_id, n) WHERE (user_id IS NOT NULL);
