-- PostgreSQL as a broker: sending.

CREATE FUNCTION moonbean.refuse(problem text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  RAISE invalid_parameter_value USING MESSAGE = 'moonbean.send: ' || problem;
END $$;

-- /queue/NAME or /topic/NAME, from the spellings that destination_read takes.
CREATE FUNCTION moonbean.destination(spelling text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  name text COLLATE "C" := spelling;
  parts text[];
  problem text;
BEGIN
  IF strpos(name, '/') > 0 OR strpos(name, ':') > 0 THEN
    parts := regexp_match(name,
      '^(java:/?(?:global/|app/|(?:comp|module)/(?:env/)?|jboss/(?:exported/)?)?|/)?(jms/)?'
      '(?:(queue|topic)(?:/|://)|((?:remote-)?temp-queue/))?(.*)$', 'i');
    name := parts[5];
    IF parts[4] IS NOT NULL OR (parts[1] = '/' AND parts[2] IS NULL AND parts[3] IS NULL) THEN
      problem := 'must start with /queue/ or /topic/';
    END IF;
  END IF;
  problem := coalesce(problem, CASE
    WHEN coalesce(name, '') = '' THEN 'has no name'
    WHEN octet_length(name) > 255 THEN 'has a name longer than 255 bytes'
    WHEN btrim(name, ' ') <> name THEN 'has a name that starts or ends with a space'
    WHEN name ~ '[\x01-\x1F\x7F]' THEN 'has a control character in its name'
    WHEN '.' || name || '.' LIKE ANY ('{%.*.%,%.#.%}')
      THEN 'has a wildcard, which only a subscription to a topic may use' END);
  IF problem IS NOT NULL THEN
    PERFORM moonbean.refuse(format('destination %L %s', left(spelling, 200), problem));
  END IF;
  RETURN CASE lower(parts[3] COLLATE "C") WHEN 'topic' THEN '/topic/' ELSE '/queue/' END || name;
END $$;

CREATE FUNCTION moonbean.subscriptions_to(destination text) RETURNS SETOF text LANGUAGE sql STABLE
BEGIN ATOMIC
  SELECT name FROM moonbean.queues
  WHERE topic = destination OR '.' || pg_catalog.substr(destination, 8) COLLATE "C" ~ pattern;
END;

CREATE FUNCTION moonbean.group_hash(group_id bytea) RETURNS bigint LANGUAGE sql IMMUTABLE
  RETURN pg_catalog.hashtextextended(pg_catalog.encode(nullif(group_id, ''), 'hex') COLLATE "C", 0) | 1;

CREATE FUNCTION moonbean.dedup_key(destination text, dedup_id bytea) RETURNS bytea LANGUAGE sql STABLE
  RETURN pg_catalog.substr(pg_catalog.sha256(
    pg_catalog.convert_to(destination || E'\n', 'UTF8') || nullif(dedup_id, '')), 1, 16);

-- The headers, with each value as text and the nulls left out; or NULL if there are none.
CREATE FUNCTION moonbean.check_headers(given jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
  IF jsonb_typeof(given) NOT IN ('object', 'null') THEN
    PERFORM moonbean.refuse('headers: expected a JSON object');
  END IF;
  -- Most need no change, and a query would double the cost of a send.
  IF given <> 'null' AND NOT given @? 'strict $.* ? (@.type() != "string")'
     AND NOT given ?| '{"",destination,priority,persistent,expires,ttl,delay,AMQ_SCHEDULED_DELAY}' THEN
    RETURN given;
  END IF;
  RETURN (SELECT jsonb_object_agg(key, CASE
      WHEN key = '' THEN moonbean.refuse('headers: a name is empty')
      WHEN jsonb_typeof(value) IN ('array', 'object')
        THEN moonbean.refuse(format('headers: %s: expected a string, a number or a boolean', key))
      WHEN key = 'destination'
        THEN moonbean.refuse('headers: destination: this is the first argument')
      WHEN key = 'priority' AND text !~ '^[0-9]$'
        THEN moonbean.refuse(format('priority: expected 0 to 9, got %L', left(text, 200)))
      WHEN key = 'persistent' AND lower(text) NOT IN ('true', 'false')
        THEN moonbean.refuse(format('persistent: expected true or false, got %L', left(text, 200)))
      WHEN key IN ('expires', 'ttl', 'delay', 'AMQ_SCHEDULED_DELAY') AND text !~ '^[0-9]+$'
        THEN moonbean.refuse(format('%s: expected a whole number of milliseconds, got %L', key,
                                    left(text, 200)))
      ELSE text END)
    FROM jsonb_each(nullif(given, 'null')), LATERAL (SELECT (value #>> '{}') COLLATE "C" AS text) t
    WHERE text IS NOT NULL);
END $$;

-- NULL for 0, and never so large that a sum of two overflows.
CREATE FUNCTION moonbean.milliseconds(digits text) RETURNS bigint LANGUAGE sql IMMUTABLE
  RETURN nullif(least(coalesce(digits::numeric, 0), 1::bigint << 60), 0)::bigint;

-- What every moonbean.send calls, and the only thing that a sender needs a right to.
CREATE FUNCTION moonbean.enqueue(destination text, body bytea, is_text boolean, content_type text,
                                 headers jsonb) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  now bigint := moonbean.now_ms();
  id uuid := gen_random_uuid();
  digits text := replace(id::text, '-', '');
  priority int := 4;
  due_at bigint;
  expires_at bigint;
  group_hash bigint;
  dedup_key bytea;
  queues text[];
  queue text;
BEGIN
  destination := moonbean.destination(destination);
  IF octet_length(body) > 256 << 20 THEN
    PERFORM moonbean.refuse('the body is larger than the limit of 256 MiB');
  END IF;
  IF headers IS NOT NULL THEN
    headers := moonbean.check_headers(headers);
    priority := coalesce((headers ->> 'priority')::int, priority);
    due_at := now + moonbean.milliseconds(coalesce(headers ->> 'delay', headers ->> 'AMQ_SCHEDULED_DELAY'));
    expires_at := least(moonbean.milliseconds(headers ->> 'expires'),
                        now + moonbean.milliseconds(headers ->> 'ttl'));
    IF expires_at <= due_at THEN
      PERFORM moonbean.refuse(format('the message would expire before its delay of %s ms is over', due_at - now));
    END IF;
    group_hash := moonbean.group_hash(convert_to(headers ->> 'JMSXGroupID', 'UTF8'));
    dedup_key := moonbean.dedup_key(destination,
      convert_to(coalesce(headers ->> 'dedup-id', headers ->> '_AMQ_DUPL_ID'), 'UTF8'));
    headers := headers - '{expires,ttl,delay,AMQ_SCHEDULED_DELAY}'::text[];
  END IF;
  IF dedup_key IS NOT NULL THEN
    INSERT INTO moonbean.dedup VALUES (dedup_key, now) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
      RETURN NULL;
    END IF;
  END IF;
  IF content_type IS NOT NULL THEN
    headers := jsonb_build_object('content-type', content_type) || coalesce(headers, '{}');
  END IF;
  queues := ARRAY[destination];
  IF starts_with(destination, '/topic/') THEN
    queues := ARRAY(SELECT * FROM moonbean.subscriptions_to(destination));
  END IF;
  FOREACH queue IN ARRAY queues LOOP
    INSERT INTO moonbean.messages (queue, place, id, sent_at, due_at, expires_at, group_hash,
                                   priority, is_text, topic, headers, body)
    VALUES (queue, moonbean.new_place(priority, due_at IS NOT NULL), id, now, due_at, expires_at,
            group_hash, priority, is_text, nullif(destination, queue), headers, coalesce(body, ''));
  END LOOP;
  RETURN 'ID:' || left(digits, 16) || '-' || right(digits, 16);
END $$;
REVOKE EXECUTE ON FUNCTION moonbean.enqueue FROM PUBLIC;

CREATE FUNCTION moonbean.parse_headers(headers text) RETURNS jsonb LANGUAGE plpgsql STRICT AS $$
DECLARE
  detail text;
BEGIN
  RETURN nullif(btrim(headers, E' \t\r\n'), '')::jsonb;
EXCEPTION WHEN data_exception THEN
  GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
  PERFORM moonbean.refuse('headers: not JSON: ' || coalesce(nullif(detail, ''), SQLERRM));
END $$;

-- moonbean.send(destination, body[, headers]), for each type that the last two may have. It returns
-- the message's id, or NULL for a repeat of a dedup id.
DO $$
DECLARE
  statement text;
BEGIN
  FOR statement IN
    SELECT format('CREATE FUNCTION moonbean.send(destination text, body %s, headers %s) RETURNS text'
                  ' LANGUAGE sql RETURN moonbean.enqueue(destination, %s, %s)',
                  body.type, headers.type, body.arguments, headers.argument)
    FROM (VALUES ('bytea', 'body, false, NULL'),
                 ('text', $x$pg_catalog.convert_to(body, 'UTF8'), true, NULL$x$),
                 ('json', $x$pg_catalog.convert_to(body::text, 'UTF8'), true, 'application/json'$x$),
                 ('jsonb', $x$pg_catalog.convert_to(body::text, 'UTF8'), true, 'application/json'$x$))
           AS body (type, arguments),
         (VALUES ('text DEFAULT NULL', 'moonbean.parse_headers(headers)'),
                 ('json', 'moonbean.parse_headers(headers::text)'),
                 ('jsonb', 'headers')) AS headers (type, argument)
  LOOP
    EXECUTE statement;
  END LOOP;
END $$;

-- Stores a host's messages, in order. A target is a topic, or the name of a queue.
CREATE FUNCTION moonbean.store(targets text[], priorities int[], delays bigint[], expiries bigint[],
                               groups bytea[], dedup_ids bytea[], timer_keys bytea[],
                               records bytea[], bodies bytea[]) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  now bigint := moonbean.now_ms();
  repeats bigint[] := '{}';
BEGIN
  IF array_remove(dedup_ids, NULL) <> '{}' THEN
    WITH keyed AS (
      SELECT n, moonbean.dedup_key(target, dedup_id) AS key
      FROM unnest(targets, dedup_ids) WITH ORDINALITY AS m (target, dedup_id, n)
      WHERE dedup_id IS NOT NULL
    ), fresh AS (
      INSERT INTO moonbean.dedup SELECT DISTINCT key, now FROM keyed ORDER BY key
      ON CONFLICT DO NOTHING RETURNING key
    )
    SELECT ARRAY(
      SELECT n FROM keyed EXCEPT
      SELECT min(n) FROM keyed WHERE (key IN (SELECT key FROM fresh)) IS TRUE GROUP BY key)
    INTO repeats;
  END IF;
  INSERT INTO moonbean.messages (queue, place, id, sent_at, due_at, expires_at, group_hash, priority,
                                 topic, timer_key, record, body)
  SELECT queue, moonbean.new_place(priority, delay > 0), gen_random_uuid(), now, now + nullif(delay, 0),
         nullif(expiry, 0), moonbean.group_hash(group_id), priority, nullif(target, queue),
         timer_key, record, body
  FROM unnest(targets, priorities, delays, expiries, groups, timer_keys, records, bodies)
         WITH ORDINALITY AS m (target, priority, delay, expiry, group_id, timer_key, record, body, n),
       LATERAL (SELECT target WHERE NOT starts_with(target, '/topic/') UNION ALL
                SELECT * FROM moonbean.subscriptions_to(target) WHERE starts_with(target, '/topic/'))
         AS q (queue)
  WHERE n NOT IN (SELECT unnest(repeats))
  ORDER BY n;
END $$;
