-- Keyed timers and the results of steps. Times are epoch milliseconds on the server's clock.

-- A timer that has fired keeps its row until a handler claims its message, so that it can still be
-- withdrawn.
CREATE TABLE moonbean.timers (
  due_at bigint NOT NULL,         -- or when it fired
  serial bigint NOT NULL,         -- orders one host's timers that are due together
  key bytea PRIMARY KEY,
  id bytea NOT NULL,              -- of its message
  host text COLLATE "C" NOT NULL, -- whose own store that is for, or '' if any host may fire it
  message bytea                   -- NULL once it has fired
);
CREATE INDEX ON moonbean.timers (host, due_at, serial) WHERE message IS NOT NULL;
CREATE INDEX ON moonbean.timers (due_at) WHERE message IS NULL;

-- The messages of timers that were cancelled or replaced after they had fired.
CREATE TABLE moonbean.withdrawn (
  id bytea PRIMARY KEY,
  at bigint NOT NULL
);
CREATE INDEX ON moonbean.withdrawn (at);

CREATE TABLE moonbean.steps (
  listener bigint,
  expires_at bigint NOT NULL,
  message bytea, -- its id
  name bytea,
  result bytea NOT NULL,
  PRIMARY KEY (listener, message, name)
);
CREATE INDEX ON moonbean.steps (expires_at);

ALTER TABLE moonbean.timers SET (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_delay = 0);
ALTER TABLE moonbean.steps SET (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_delay = 0);

-- The message id in a host's encoding of a message, and whether that is a dead letter.
CREATE FUNCTION moonbean.record_id(record bytea) RETURNS bytea LANGUAGE sql IMMUTABLE
  RETURN pg_catalog.substr(record, 17, 16);
CREATE FUNCTION moonbean.is_letter(record bytea) RETURNS boolean LANGUAGE sql IMMUTABLE
  RETURN pg_catalog.get_bit(record, 12 * 8 + 12) = 1;

-- Withdraws these keys' timers, and sets those that have a message. The last of a key counts.
CREATE FUNCTION moonbean.set_timers(keys bytea[], delays bigint[], serials bigint[], hosts text[],
                                    messages bytea[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  now bigint := moonbean.now_ms();
  fired_keys bytea[];
  fired_ids bytea[];
  missed bigint;
BEGIN
  LOOP
    WITH earlier AS (DELETE FROM moonbean.timers WHERE key = ANY (keys) RETURNING key, id, message IS NULL AS fired)
    SELECT array_agg(key), array_agg(id) INTO fired_keys, fired_ids FROM earlier WHERE fired;
    IF fired_keys IS NOT NULL THEN
      INSERT INTO moonbean.withdrawn SELECT unnest(fired_ids), now ON CONFLICT DO NOTHING;
      DELETE FROM moonbean.messages WHERE timer_key = ANY (fired_keys) AND moonbean.record_id(record) = ANY (fired_ids);
    END IF;
    WITH wanted AS (
      SELECT * FROM (
        SELECT DISTINCT ON (key) * FROM unnest(keys, delays, serials, hosts, messages)
          WITH ORDINALITY AS t (key, delay, serial, host, message, n) ORDER BY key, n DESC) last
      WHERE message IS NOT NULL
    ), added AS (
      INSERT INTO moonbean.timers
      SELECT now + delay, serial, key, moonbean.record_id(message), host, message FROM wanted
      ON CONFLICT DO NOTHING RETURNING 1
    ) SELECT (SELECT count(*) FROM wanted) - (SELECT count(*) FROM added) INTO missed;
    -- At READ COMMITTED, another transaction may have set one of them meanwhile.
    EXIT WHEN missed = 0;
  END LOOP;
END $$;

-- From now on these timers cannot be withdrawn. One that has been is reported as the inbox reports a
-- repeat, since its message must have no effect either.
CREATE FUNCTION moonbean.claim_timers(keys bytea[], ids bytea[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  DELETE FROM moonbean.timers t USING unnest(keys, ids) AS claimed (key, id)
  WHERE t.key = claimed.key AND t.id = claimed.id;
  IF EXISTS (SELECT FROM moonbean.withdrawn WHERE id = ANY (ids)) THEN
    RAISE unique_violation USING MESSAGE = 'a timer has been cancelled or replaced',
      SCHEMA = 'moonbean', CONSTRAINT = 'inbox_pkey';
  END IF;
END $$;

-- The positions, from 0, of those that have been withdrawn.
CREATE FUNCTION moonbean.find_withdrawn(ids bytea[]) RETURNS SETOF bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY SELECT n - 1 FROM unnest(ids) WITH ORDINALITY AS wanted (id, n)
  WHERE EXISTS (SELECT FROM moonbean.withdrawn w WHERE w.id = wanted.id);
END $$;

-- Marks some of what this host may fire as fired, and returns it for the caller to send.
CREATE FUNCTION moonbean.fire_timers(own_host text, ahead bigint, most int, most_bytes int)
RETURNS TABLE (lateness bigint, content bytea) LANGUAGE plpgsql AS $$
DECLARE
  now bigint := moonbean.now_ms() + ahead;
BEGIN
  RETURN QUERY
  WITH locked AS (
    SELECT t.*, sum(octet_length(t.message)) OVER (ORDER BY t.due_at, t.serial ROWS UNBOUNDED PRECEDING)
                  - octet_length(t.message) AS bytes_before
    FROM unnest(ARRAY[own_host, '']) wanted, LATERAL (
      SELECT key, due_at, serial, message FROM moonbean.timers
      WHERE host = wanted AND message IS NOT NULL AND due_at <= now
      ORDER BY due_at, serial LIMIT most FOR UPDATE SKIP LOCKED) t
  ), due AS (
    SELECT * FROM locked WHERE bytes_before < most_bytes ORDER BY due_at, serial LIMIT most
  ), fired AS (
    UPDATE moonbean.timers t SET message = NULL, due_at = now FROM due WHERE t.key = due.key
  ) SELECT now - due_at, message FROM due ORDER BY due_at, serial;
END $$;

CREATE FUNCTION moonbean.next_timer(own_host text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT min((SELECT due_at FROM moonbean.timers WHERE host = wanted AND message IS NOT NULL
                      ORDER BY due_at LIMIT 1)) FROM unnest(ARRAY[own_host, '']) wanted);
END $$;

-- The hosts whose own stores some timers are for, at one probe of the index for each.
CREATE FUNCTION moonbean.timer_hosts() RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := '';
BEGIN
  LOOP
    SELECT host INTO name FROM moonbean.timers WHERE host > name AND message IS NOT NULL ORDER BY host LIMIT 1;
    EXIT WHEN name IS NULL;
    RETURN NEXT name;
  END LOOP;
END $$;

-- Gives some of a dead host's timers to another, and says how many.
CREATE FUNCTION moonbean.adopt_timers(orphan text, heir text, most int) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
  moved int;
BEGIN
  UPDATE moonbean.timers SET host = heir WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM moonbean.timers WHERE host = orphan AND message IS NOT NULL
    ORDER BY due_at LIMIT most FOR UPDATE SKIP LOCKED));
  GET DIAGNOSTICS moved = ROW_COUNT;
  RETURN moved;
END $$;

-- Stores the results that have a name, and then returns those of the other messages, by position from
-- 0. Each of those is kept for as long as it says from now on.
CREATE FUNCTION moonbean.exchange_steps(owner bigint, ids bytea[], keeps bigint[], names bytea[], results bytea[])
RETURNS TABLE (asker bigint, step_name bytea, step_result bytea) LANGUAGE plpgsql AS $$
DECLARE
  now bigint := moonbean.now_ms();
BEGIN
  INSERT INTO moonbean.steps SELECT owner, now + keep, id, name, result
  FROM unnest(ids, keeps, names, results) AS s (id, keep, name, result)
  WHERE name IS NOT NULL ON CONFLICT DO NOTHING;
  RETURN QUERY
  UPDATE moonbean.steps s SET expires_at = now + asked.keep
  FROM unnest(ids, keeps, names) WITH ORDINALITY AS asked (id, keep, name, n)
  WHERE asked.name IS NULL AND s.listener = owner AND s.message = asked.id
  RETURNING asked.n - 1, s.name, s.result;
END $$;

CREATE FUNCTION moonbean.forget_steps(owner bigint, ids bytea[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  DELETE FROM moonbean.steps WHERE listener = owner AND message = ANY (ids);
END $$;

-- Deletes a part of what is too old, and says whether there may be more. The steps of a dead letter
-- are kept for as long again.
CREATE FUNCTION moonbean.sweep_flow(timers_kept bigint, steps_kept bigint) RETURNS boolean
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
  now bigint := moonbean.now_ms();
  most CONSTANT int := 10000;
  old_timers tid[];
  old_withdrawals tid[];
  old_steps tid[];
BEGIN
  old_timers := ARRAY(SELECT ctid FROM moonbean.timers WHERE message IS NULL AND due_at < now - timers_kept
                  LIMIT most FOR UPDATE SKIP LOCKED);
  old_withdrawals := ARRAY(SELECT ctid FROM moonbean.withdrawn WHERE at < now - timers_kept
                       LIMIT most FOR UPDATE SKIP LOCKED);
  old_steps := ARRAY(SELECT ctid FROM moonbean.steps WHERE expires_at < now LIMIT most FOR UPDATE SKIP LOCKED);
  DELETE FROM moonbean.timers WHERE ctid = ANY (old_timers);
  DELETE FROM moonbean.withdrawn WHERE ctid = ANY (old_withdrawals);
  IF old_steps <> '{}' THEN
    UPDATE moonbean.steps SET expires_at = now + steps_kept WHERE ctid = ANY (old_steps)
      AND message IN (SELECT moonbean.record_id(record) FROM moonbean.messages WHERE moonbean.is_letter(record));
    DELETE FROM moonbean.steps WHERE ctid = ANY (old_steps);
  END IF;
  RETURN most IN (cardinality(old_timers), cardinality(old_withdrawals), cardinality(old_steps));
END $$;

-- Their plans must not depend on how full a table once was.
DO $$
DECLARE
  name text;
BEGIN
  FOREACH name IN ARRAY '{set_timers,claim_timers,find_withdrawn,fire_timers,next_timer,timer_hosts,
                          adopt_timers,exchange_steps,forget_steps}'::text[] LOOP
    EXECUTE format('ALTER FUNCTION moonbean.%I SET enable_seqscan = off SET enable_bitmapscan = off'
                   ' SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off'
                   ' SET plan_cache_mode = force_generic_plan', name);
  END LOOP;
END $$;
