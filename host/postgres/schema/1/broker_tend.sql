-- PostgreSQL as a broker: what the commands and the console need.

-- The queues that dead letters have gone to, so that every host knows where to look.
CREATE TABLE moonbean.letter_queues (name text COLLATE "C" PRIMARY KEY);

-- Exact up to 200,000 messages. Beyond that it is scaled up from some 500 of the table's pages.
CREATE FUNCTION moonbean.count(queue_name text, from_place bigint, OUT total bigint, OUT estimated boolean)
LANGUAGE plpgsql STABLE AS $$
DECLARE
  most CONSTANT int := 200000;
  share float8;
BEGIN
  SELECT count(*) INTO total FROM (
    SELECT FROM moonbean.messages WHERE queue = queue_name AND place >= from_place LIMIT most + 1) m;
  estimated := total > most;
  IF estimated THEN
    share := least(1, 500.0 * 8192 / pg_relation_size('moonbean.messages'));
    SELECT greatest(total, count(*) / share) INTO total
    FROM moonbean.messages TABLESAMPLE SYSTEM (100 * share) REPEATABLE (0)
    WHERE queue = queue_name AND place >= from_place;
  END IF;
END $$;

-- A JSON array of the queues that have messages or consumers, and of the subscriptions.
CREATE FUNCTION moonbean.census() RETURNS json LANGUAGE plpgsql STABLE
SET jit = off SET plan_cache_mode = force_custom_plan SET enable_bitmapscan = off SET enable_seqscan = off AS $$
BEGIN
  RETURN (
    SELECT coalesce(json_strip_nulls(json_agg(json_build_object(
      'name', name, 'depth', present.total, 'delayed', delayed.total,
      'estimated', nullif(present.estimated, false),
      'inFlight', least(coalesce(h.held - h.retrying, 0), present.total), 'retrying', coalesce(h.retrying, 0),
      'oldestAgeMs', (SELECT greatest(0, moonbean.now_ms() - min(head.at)) FROM generate_series(0, 9) lane,
                        LATERAL (SELECT coalesce(due_at, sent_at) FROM moonbean.messages
                                 WHERE queue = name AND place >= moonbean.place(lane, 0)
                                   AND place < moonbean.place(lane + 1, 0) ORDER BY place LIMIT 1) AS head (at)
                      HAVING count(*) > 0),
      'consumers', coalesce(h.listeners, '{}'), 'topic', q.topic,
      'durable', CASE WHEN q.topic IS NOT NULL THEN q.until IS NULL END,
      'orphan', CASE WHEN q.topic IS NOT NULL THEN q.until IS NULL AND h.listeners IS NULL END,
      'deadLetterQueue', name IN (SELECT l.name FROM moonbean.letter_queues l)) ORDER BY name)), '[]')
    FROM (SELECT * FROM moonbean.queue_names('/')
          UNION SELECT queue FROM moonbean.holders WHERE starts_with(queue, '/queue/')
          UNION SELECT s.name FROM moonbean.queues s WHERE topic IS NOT NULL) AS names (name)
      LEFT JOIN moonbean.queues q USING (name),
      LATERAL (SELECT sum(cardinality(held)) AS held, sum(cardinality(retrying)) AS retrying,
                      array_agg(listener ORDER BY listener) FILTER (WHERE listener <> '' AND id > 0) AS listeners
               FROM moonbean.holders WHERE queue = name AND until >= moonbean.now_ms()) h,
      moonbean.count(name, 0) present, moonbean.count(name, moonbean.place(10, 0)) delayed);
END $$;

-- Whether there is such a queue.
CREATE FUNCTION moonbean.has_queue(queue_name text) RETURNS boolean LANGUAGE plpgsql STABLE
SET enable_seqscan = off AS $$
BEGIN
  RETURN EXISTS (SELECT FROM moonbean.queues WHERE name = queue_name)
    OR EXISTS (SELECT FROM moonbean.letter_queues WHERE name = queue_name)
    OR EXISTS (SELECT FROM moonbean.messages WHERE queue = queue_name);
END $$;

-- The places of the next few megabytes of a queue, and whether each is held and in retry.
CREATE FUNCTION moonbean.page(queue_name text, from_place bigint, most int)
RETURNS TABLE (place bigint, held boolean, retrying boolean) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
  RETURN QUERY
  SELECT m.place, m.place IN (SELECT unnest(h.held) FROM moonbean.holders h WHERE queue = queue_name),
         m.place IN (SELECT unnest(h.retrying) FROM moonbean.holders h WHERE queue = queue_name)
  FROM (SELECT x.place, sum(octet_length(body)) OVER (ORDER BY x.place ROWS UNBOUNDED PRECEDING)
                        - octet_length(body) AS bytes_before
        FROM moonbean.messages x WHERE queue = queue_name AND x.place >= from_place
        ORDER BY x.place LIMIT most) m
  WHERE bytes_before < 4 << 20;
END $$;

-- Deletes those of the messages that nobody holds, and returns their places.
CREATE FUNCTION moonbean.remove(queue_name text, places bigint[]) RETURNS SETOF bigint LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
  PERFORM moonbean.lock_queue(queue_name);
  RETURN QUERY
  WITH removed AS (
    DELETE FROM moonbean.messages WHERE ctid = ANY (moonbean.addresses(queue_name, places))
      AND place NOT IN (SELECT unnest(held) FROM moonbean.holders WHERE queue = queue_name)
    RETURNING place
  ) SELECT place FROM removed ORDER BY place;
END $$;

-- Deletes a subscription. As JSON, it gives how many messages that held, who is using it, or neither
-- if there is none.
CREATE FUNCTION moonbean.unsubscribe(queue_name text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
  consumer text;
  deleted bigint;
BEGIN
  PERFORM moonbean.lock_queue(queue_name);
  PERFORM moonbean.end_lease(id, false) FROM moonbean.holders
  WHERE queue = queue_name AND until < moonbean.now_ms();
  SELECT listener INTO consumer FROM moonbean.holders WHERE queue = queue_name;
  IF FOUND THEN
    RETURN json_build_object('consumer', consumer);
  END IF;
  DELETE FROM moonbean.queues WHERE name = queue_name AND topic IS NOT NULL;
  IF NOT FOUND THEN
    RETURN '{}';
  END IF;
  DELETE FROM moonbean.messages WHERE queue = queue_name;
  GET DIAGNOSTICS deleted = ROW_COUNT;
  RETURN json_build_object('count', deleted);
END $$;
