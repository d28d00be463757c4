-- PostgreSQL as a broker: taking messages. These run at READ COMMITTED, and whatever changes a
-- queue's holders has that queue's lock. Their plans must not depend on how full a table once was,
-- so the ones that hosts call are given settings at the end of this file.

CREATE FUNCTION moonbean.lock_queue(name text) RETURNS void LANGUAGE sql
  RETURN pg_catalog.pg_advisory_xact_lock(1835365749, pg_catalog.hashtext(name COLLATE "C"));

-- Where the rows are, which stays true under the queue's lock. It probes the index for each, whereas
-- `place = ANY (places)` scans the whole queue if that was short when the plan was made.
CREATE FUNCTION moonbean.addresses(name text, places bigint[]) RETURNS tid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(SELECT m.ctid FROM unnest(places) wanted, LATERAL (
    SELECT ctid FROM moonbean.messages WHERE queue = name AND place = wanted OFFSET 0) m);
END $$;

-- Makes the queue's holders search again from the earliest of these places.
CREATE FUNCTION moonbean.rewind(name text, places bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  earliest bigint := (SELECT min(place % moonbean.place(1, 0)) FROM unnest(places) place);
BEGIN
  UPDATE moonbean.holders SET floors = ARRAY(SELECT least(floor, earliest) FROM unnest(floors) floor)
  WHERE queue = name AND earliest IS NOT NULL;
END $$;

-- Ends a lease, so that what it holds can be taken again. A row that is locked is being finished.
CREATE FUNCTION moonbean.end_lease(holder bigint, died boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  h moonbean.holders;
BEGIN
  DELETE FROM moonbean.holders WHERE id = holder RETURNING * INTO h;
  -- No listener's code runs on a pending send, so none can be to blame.
  IF died AND NOT starts_with(h.queue, '/pending/') THEN
    UPDATE moonbean.messages SET deaths = least(deaths + 1, 100), attempts = greatest(attempts, 1)
    WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM moonbean.messages
      WHERE ctid = ANY (moonbean.addresses(h.queue, ARRAY(SELECT unnest(h.held) EXCEPT SELECT unnest(h.retrying))))
      FOR UPDATE SKIP LOCKED));
  END IF;
  PERFORM moonbean.rewind(h.queue, h.held);
END $$;

-- Starts a lease, or goes on with one that a lost connection has left. Returns the places that it
-- holds already, or NULL if it is new. With `subscribed`, the queue is a subscription to that topic.
CREATE FUNCTION moonbean.attach(holder bigint, queue_name text, host_id text, listener_name text,
                                selector_text text, one_at_a_time boolean, lease_ms bigint,
                                subscribed text, durable boolean) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
  now bigint := moonbean.now_ms();
  selector_hash bigint := hashtextextended(selector_text COLLATE "C", 0);
  words text[] := string_to_array(substr(subscribed, 8), '.');
  rival text;
  kept bigint[];
BEGIN
  PERFORM moonbean.lock_queue(queue_name);
  -- Ids grow with time. An earlier one of the same host belongs to a process that has gone.
  PERFORM moonbean.end_lease(id, true) FROM moonbean.holders
  WHERE queue = queue_name AND id <> holder
    AND (host = host_id AND listener = listener_name AND id < holder
         OR until < now AND NOT EXISTS (SELECT FROM moonbean.holders WHERE id = holder));
  SELECT h.listener INTO rival FROM moonbean.holders h, moonbean.queues q
  WHERE h.queue = queue_name AND q.name = queue_name AND q.topic IS NOT NULL
    AND (q.topic, h.selector) IS DISTINCT FROM (subscribed, selector_hash);
  IF FOUND THEN
    RAISE EXCEPTION '% is in use by % with a different selector or topic, and each would discard the '
      'other''s messages: give this listener its own subscriptionName', queue_name, rival;
  END IF;
  INSERT INTO moonbean.queues
  VALUES (queue_name, subscribed,
          (SELECT '^' || string_agg(CASE word WHEN '*' THEN '\.[^.]*' WHEN '#' THEN '(\.[^.]*)*'
                    ELSE '\.' || regexp_replace(word, '[!-/:-@[-`{-~]', '\\\&', 'g') END, '') || '$'
           FROM unnest(words) word WHERE words && '{*,#}'),
          CASE WHEN NOT durable THEN now + 2 * lease_ms END)
  ON CONFLICT (name) DO UPDATE SET topic = excluded.topic, pattern = excluded.pattern, until = excluded.until;
  UPDATE moonbean.holders SET since = now WHERE id = holder RETURNING held INTO kept;
  IF FOUND THEN
    RETURN kept;
  END IF;
  INSERT INTO moonbean.holders (id, queue, host, listener, selector, in_order, lease, since, until)
  VALUES (holder, queue_name, host_id, listener_name, selector_hash, one_at_a_time, lease_ms, now,
          now + lease_ms);
  RETURN NULL;
END $$;

CREATE FUNCTION moonbean.detach(holder bigint, queue_name text, for_good boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM moonbean.lock_queue(queue_name);
  PERFORM moonbean.end_lease(holder, false);
  DELETE FROM moonbean.queues WHERE name = queue_name AND until IS NOT NULL AND for_good
    AND NOT EXISTS (SELECT FROM moonbean.holders WHERE queue = queue_name);
END $$;

-- Moves `settled` on. Whoever has drawn a serial number holds a lock on the sequence until its
-- transaction ends, and a prepared transaction may change its name.
CREATE FUNCTION moonbean.observe_senders(INOUT h moonbean.holders, now bigint) LANGUAGE plpgsql AS $$
DECLARE
  drawn bigint := coalesce(pg_sequence_last_value('moonbean.serials'), 0);
  senders text[];
  prepared boolean;
BEGIN
  IF drawn = h.settled OR now BETWEEN h.drawn_at AND h.drawn_at + 100 THEN
    RETURN;
  END IF;
  SELECT coalesce(array_agg(virtualtransaction), '{}'), bool_or(pid IS NULL) INTO senders, prepared
  FROM pg_locks
  WHERE relation = 'moonbean.serials'::regclass AND pid IS DISTINCT FROM pg_backend_pid()
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
  IF prepared IS NOT TRUE AND NOT senders && h.senders THEN
    h.settled := CASE WHEN senders = '{}' THEN drawn ELSE h.drawn END;
    h.drawn := drawn;
    h.senders := senders;
  END IF;
  h.drawn_at := now;
END $$;

-- Records what the holder has done with its messages.
CREATE FUNCTION moonbean.settle(INOUT h moonbean.holders, finished bigint[], unwanted bigint[],
                                retried bigint[], attempts_used int[]) LANGUAGE plpgsql AS $$
DECLARE
  gone bigint[] := finished || unwanted;
BEGIN
  IF retried <> '{}' THEN
    UPDATE moonbean.messages m SET attempts = r.used, deaths = 0
    FROM (SELECT (SELECT ctid FROM moonbean.messages WHERE queue = h.queue AND place = retry.place
                  FOR UPDATE SKIP LOCKED), max(used)
          FROM unnest(retried, attempts_used) AS retry (place, used) GROUP BY place) AS r (address, used)
    WHERE m.ctid = r.address AND (m.attempts, m.deaths) <> (r.used, 0);
    h.retrying := ARRAY(SELECT DISTINCT unnest(h.retrying || retried));
  END IF;
  IF finished <> '{}' THEN
    DELETE FROM moonbean.messages WHERE ctid = ANY (moonbean.addresses(h.queue, finished));
  END IF;
  IF unwanted <> '{}' THEN
    UPDATE moonbean.messages SET unwanted_by = unwanted_by || h.selector
    WHERE ctid = ANY (moonbean.addresses(h.queue, unwanted));
    PERFORM moonbean.rewind(h.queue, unwanted);
  END IF;
  IF gone <> '{}' THEN
    SELECT coalesce(array_agg(place), '{}'), coalesce(array_agg(group_hash), '{}') INTO h.held, h.groups
    FROM (SELECT unnest(h.held), unnest(h.groups)) AS held (place, group_hash)
    WHERE place NOT IN (SELECT unnest(gone));
  END IF;
  IF h.retrying <> '{}' AND gone <> '{}' THEN
    h.retrying := ARRAY(SELECT unnest(h.retrying) EXCEPT SELECT unnest(gone));
  END IF;
END $$;

-- A delayed message joins the back of its lane when it falls due.
CREATE FUNCTION moonbean.release_due(name text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  UPDATE moonbean.messages m SET place = due.place
  FROM (SELECT address, moonbean.new_place(priority, false) FROM (
          SELECT ctid, priority FROM moonbean.messages
          WHERE queue = name AND place >= 10::bigint << 56 AND due_at <= now
          ORDER BY due_at, place LIMIT 4096 FOR UPDATE SKIP LOCKED) AS d (address, priority)
       ) AS due (address, place)
  WHERE m.ctid = due.address;
END $$;

CREATE FUNCTION moonbean.next_due(name text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT due_at FROM moonbean.messages WHERE queue = name AND place >= 10::bigint << 56
          ORDER BY due_at LIMIT 1);
END $$;

-- For each lane, the first place from the holder's floor that nobody holds, or NULL.
CREATE FUNCTION moonbean.heads(h moonbean.holders, held bigint[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT (SELECT place FROM moonbean.messages
            WHERE queue = h.queue AND place >= moonbean.place(lane, h.floors[lane + 1])
              AND place < moonbean.place(lane + 1, 0) AND place NOT IN (SELECT unnest(held))
              AND (h.selector = ANY (unwanted_by)) IS NOT TRUE
            ORDER BY place LIMIT 1)
    FROM generate_series(0, 9) lane);
END $$;

-- Adds up to `wanted` messages to the holder's, in order, and moves its floors up. A group is with
-- one holder at a time, which gets no more of it while one of them waits for a retry.
CREATE FUNCTION moonbean.take(INOUT h moonbean.holders, wanted int) LANGUAGE plpgsql AS $$
DECLARE
  held bigint[] := h.held;
  barred bigint[] := '{}';
  heads bigint[];
  other moonbean.holders;
  places bigint[] := '{}';
  groups bigint[] := '{}';
  deaths smallint[] := '{}';
  room bigint := 16 << 20;
  idle boolean := cardinality(h.held) <= cardinality(h.retrying);
  first_suspect int;
  trusted_at bigint := h.since + 5000;
BEGIN
  FOR other IN SELECT * FROM moonbean.holders WHERE queue = h.queue AND id <> h.id LOOP
    held := held || other.held;
    barred := barred || array_remove(other.groups, 0);
    IF h.in_order AND other.listener = h.listener AND other.held <> '{}' THEN
      wanted := 0;
    END IF;
  END LOOP;
  IF h.retrying <> '{}' THEN
    barred := barred || ARRAY(
      SELECT group_hash FROM (SELECT unnest(h.held), unnest(h.groups)) AS own (place, group_hash)
      WHERE group_hash <> 0 AND place IN (SELECT unnest(h.retrying)));
  END IF;
  h.wary := h.wary AND NOT idle;
  heads := moonbean.heads(h, held);
  FOR lane IN 0..9 LOOP
    h.floors[lane + 1] := least(heads[lane + 1] - moonbean.place(lane, 0), h.settled + 1);
    CONTINUE WHEN heads[lane + 1] IS NULL OR h.wary OR cardinality(places) >= wanted OR room <= 0;
    -- One snapshot serves the whole lane, or a message could overtake one that commits meanwhile.
    SELECT places || array_agg(place), groups || array_agg(coalesce(group_hash, 0)),
           deaths || array_agg(m.died), room - coalesce(sum(size), 0)
    INTO places, groups, deaths, room
    FROM (SELECT place, group_hash, x.deaths AS died, octet_length(body) AS size,
                 sum(octet_length(body)) OVER (ORDER BY place ROWS UNBOUNDED PRECEDING) AS total
          FROM moonbean.messages x
          WHERE queue = h.queue AND place >= moonbean.place(lane, h.floors[lane + 1])
            AND place < moonbean.place(lane + 1, 0) AND place NOT IN (SELECT unnest(held))
            AND (group_hash IS NULL OR group_hash NOT IN (SELECT unnest(barred)))
            AND (h.selector = ANY (unwanted_by)) IS NOT TRUE
          ORDER BY place LIMIT wanted - cardinality(places)) m
    WHERE total - size < room;
  END LOOP;
  -- Messages that two hosts have died with are taken apart from others, and then one at a time. That
  -- last trial is left to a link that has been up for a while, so that a spate of deaths and cuts
  -- with some other cause convicts nothing.
  IF 3 <= ANY (deaths) AND moonbean.now_ms() < trusted_at THEN
    INSERT INTO moonbean.holders (id, queue, host, listener, selector, in_order, lease, since, until,
                                  held, groups, retrying)
    SELECT -min(place), h.queue, '', h.listener, h.selector, h.in_order, 0, h.since, trusted_at,
           array_agg(place), array_agg(group_hash), array_agg(place)
    FROM unnest(places, groups, deaths) AS m (place, group_hash, died) WHERE died >= 3;
    wanted := 0;
  ELSIF 2 <= ANY (deaths) THEN
    SELECT min(n) INTO first_suspect FROM unnest(deaths) WITH ORDINALITY AS d (died, n) WHERE died >= 2;
    h.wary := first_suspect = 1 AND idle;
    wanted := CASE WHEN NOT h.wary THEN first_suspect - 1 WHEN 3 <= ANY (deaths[:32]) THEN 1 ELSE 32 END;
  END IF;
  h.held := h.held || places[:wanted];
  h.groups := h.groups || groups[:wanted];
END $$;

-- A holder's whole conversation: it reports, renews its lease and takes more. `taken` is NULL if the
-- lease has been ended. `due_in` is the time until the next delayed message.
CREATE FUNCTION moonbean.exchange(holder bigint, queue_name text, finished bigint[], unwanted bigint[],
                                  retried bigint[], attempts_used int[], wanted int,
                                  OUT taken bigint[], OUT due_in bigint) LANGUAGE plpgsql AS $$
DECLARE
  now bigint;
  h moonbean.holders;
  was moonbean.holders;
  kept int;
BEGIN
  PERFORM moonbean.lock_queue(queue_name);
  now := moonbean.now_ms();
  IF (SELECT until < now FROM moonbean.holders WHERE id = holder) THEN
    -- Nobody has ended this lease, so the server has been out of reach. The others get their chance.
    UPDATE moonbean.holders SET until = now + lease WHERE queue = queue_name;
  END IF;
  PERFORM moonbean.end_lease(id, true) FROM moonbean.holders WHERE queue = queue_name AND until < now;
  SELECT * INTO h FROM moonbean.holders WHERE id = holder;
  IF NOT FOUND THEN
    RETURN;
  END IF;
  was := h;
  h := moonbean.settle(h, finished, unwanted, retried, attempts_used);
  due_in := moonbean.next_due(queue_name) - now;
  IF due_in <= 0 AND wanted > 0 THEN
    PERFORM moonbean.release_due(queue_name, now);
    due_in := moonbean.next_due(queue_name) - now;
  END IF;
  kept := cardinality(h.held);
  h := moonbean.take(moonbean.observe_senders(h, now), wanted);
  taken := h.held[kept + 1:];
  IF h.until - now < h.lease * 3 / 4 OR taken || finished || unwanted || retried <> '{}'
     OR (h.floors, h.drawn) <> (was.floors, was.drawn) THEN
    UPDATE moonbean.holders
    SET until = now + lease, wary = h.wary, floors = h.floors, settled = h.settled, drawn = h.drawn,
        drawn_at = h.drawn_at, senders = h.senders, held = h.held, groups = h.groups, retrying = h.retrying
    WHERE id = holder;
  END IF;
END $$;

-- How long each of these holders has to wait for a message, where one is in sight. `pulse` stays the
-- same until some transaction ends, and then there is nothing to look for.
CREATE FUNCTION moonbean.look(ids bigint[], last_pulse text)
RETURNS TABLE (pulse text, holder bigint, wait bigint) LANGUAGE plpgsql AS $$
BEGIN
  pulse := pg_current_snapshot();
  RETURN NEXT;
  IF pulse IS DISTINCT FROM last_pulse THEN
    RETURN QUERY SELECT * FROM moonbean.waits(ids);
  END IF;
END $$;

CREATE FUNCTION moonbean.waits(ids bigint[]) RETURNS TABLE (pulse text, holder bigint, wait bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT NULL, h.id, CASE
    WHEN 0 < ANY (moonbean.heads(h, ARRAY(SELECT unnest(held) FROM moonbean.holders WHERE queue = h.queue)))
    THEN 0 ELSE moonbean.next_due(h.queue) - moonbean.now_ms() END
  FROM moonbean.holders h WHERE h.id = ANY (ids);
END $$;

-- Deletes messages in the transaction of their effects or their dead letters. If one has gone, that
-- has happened before, which is reported as the inbox reports it.
CREATE FUNCTION moonbean.finish(queue_name text, places bigint[], ids bytea[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  deleted int;
BEGIN
  -- Reading the rows first would make serializable transactions conflict. Put like this, the only
  -- plan is a probe for each; plain equalities would let a plan for a short queue scan all of it.
  DELETE FROM moonbean.messages m
  USING unnest(array_fill(queue_name, ARRAY[cardinality(places)]), places, ids) AS f (queue, place, id)
  WHERE m.queue = ANY (ARRAY[f.queue]) AND m.place BETWEEN f.place AND f.place AND uuid_send(m.id) = f.id;
  GET DIAGNOSTICS deleted = ROW_COUNT;
  IF deleted < cardinality(places) THEN
    RAISE unique_violation USING MESSAGE = 'a message of ' || queue_name || ' has been finished already',
      SCHEMA = 'moonbean', CONSTRAINT = 'inbox_pkey';
  END IF;
END $$;

-- Gives sends to a host's store, unless some have gone elsewhere. Asked again, it answers the same.
CREATE FUNCTION moonbean.hand_over(queue_name text, places bigint[], ids bytea[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM moonbean.lock_queue(queue_name);
  IF NOT EXISTS (SELECT FROM moonbean.receipts WHERE queue = queue_name AND first_id = ids[1]) THEN
    PERFORM moonbean.finish(queue_name, places, ids);
  END IF;
  INSERT INTO moonbean.receipts VALUES (queue_name, ids[1], moonbean.now_ms())
  ON CONFLICT (queue) DO UPDATE SET first_id = excluded.first_id, given_at = excluded.given_at;
  RETURN true;
EXCEPTION WHEN unique_violation THEN
  RETURN false;
END $$;

-- Moves the sends that were waiting for a dead host's store to this host's queue, if the two have a
-- listener in common. Returns how many it moved. It also shows that this host lives, and has no
-- handover under way.
CREATE FUNCTION moonbean.adopt(queue_name text, own_listeners text[], lease_ms bigint, adopts boolean)
RETURNS int LANGUAGE plpgsql AS $$
DECLARE
  now bigint := moonbean.now_ms();
  orphan text;
  moved bigint[];
  timers int;
BEGIN
  DELETE FROM moonbean.receipts WHERE queue = queue_name;
  INSERT INTO moonbean.hosts VALUES (queue_name, own_listeners, now + lease_ms)
  ON CONFLICT (queue) DO UPDATE SET listeners = own_listeners, until = excluded.until;
  IF NOT adopts OR own_listeners = '{}' OR NOT pg_try_advisory_xact_lock(1835365750, 0) THEN
    RETURN 0;
  END IF;
  INSERT INTO moonbean.hosts SELECT name, NULL, now + lease_ms
  FROM (SELECT moonbean.queue_names('/pending/~') UNION ALL SELECT moonbean.timer_hosts()) AS names (name)
  WHERE NOT EXISTS (SELECT FROM moonbean.hosts WHERE queue = name) ON CONFLICT DO NOTHING;
  SELECT queue INTO orphan FROM moonbean.hosts
  WHERE until < now AND (listeners IS NULL OR listeners && own_listeners) LIMIT 1 FOR UPDATE SKIP LOCKED;
  IF NOT FOUND THEN
    RETURN 0;
  END IF;
  PERFORM moonbean.lock_queue(orphan), moonbean.lock_queue(queue_name);
  PERFORM moonbean.end_lease(id, false) FROM moonbean.holders WHERE queue = orphan;
  WITH adopted AS (
    UPDATE moonbean.messages SET queue = queue_name WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM moonbean.messages WHERE queue = orphan ORDER BY place LIMIT 10000))
    RETURNING place
  ) SELECT coalesce(array_agg(place), '{}') INTO moved FROM adopted;
  PERFORM moonbean.rewind(queue_name, moved);
  timers := moonbean.adopt_timers(orphan, queue_name, 10000);
  DELETE FROM moonbean.hosts WHERE queue = orphan AND greatest(cardinality(moved), timers) < 10000;
  RETURN cardinality(moved) + timers;
END $$;

-- Deletes a part of what nobody needs any more, and says whether there may be more.
CREATE FUNCTION moonbean.sweep(dedup_window_ms bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  now bigint := moonbean.now_ms();
  most CONSTANT int := 10000;
  queue_name text;
  doomed tid[] := '{}';
  deleted int;
BEGIN
  IF NOT pg_try_advisory_xact_lock(1835365750, 0) THEN
    RETURN false;
  END IF;
  FOR queue_name IN SELECT DISTINCT queue FROM moonbean.holders WHERE until + lease < now LOOP
    PERFORM moonbean.lock_queue(queue_name);
    PERFORM moonbean.end_lease(id, true) FROM moonbean.holders WHERE queue = queue_name AND until + lease < now;
  END LOOP;
  UPDATE moonbean.queues q SET until = h.until + h.lease FROM moonbean.holders h
  WHERE h.queue = q.name AND q.until < h.until + h.lease;
  DELETE FROM moonbean.queues WHERE (until < now OR starts_with(name, '/pending/~'))
    AND NOT EXISTS (SELECT FROM moonbean.holders WHERE queue = name);
  DELETE FROM moonbean.hosts h WHERE until < now - dedup_window_ms
    AND NOT EXISTS (SELECT FROM moonbean.messages WHERE queue = h.queue);
  DELETE FROM moonbean.receipts WHERE given_at < now - 365 * 86400000::bigint;
  FOR queue_name IN SELECT * FROM moonbean.queue_names('/') LOOP
    IF EXISTS (SELECT FROM moonbean.queues WHERE name = queue_name) THEN
      -- A consumer sees to what expires here, unless its selector has passed over it.
      doomed := doomed || ARRAY(SELECT ctid FROM (
        SELECT ctid, unwanted_by FROM moonbean.messages WHERE queue = queue_name
          AND expires_at < now - dedup_window_ms ORDER BY expires_at LIMIT most) m WHERE unwanted_by IS NOT NULL);
    ELSIF starts_with(queue_name, '/subscription/') THEN
      doomed := doomed || ARRAY(SELECT ctid FROM moonbean.messages WHERE queue = queue_name LIMIT most);
    ELSE
      doomed := doomed || ARRAY(SELECT ctid FROM moonbean.messages WHERE queue = queue_name
                                  AND expires_at < now - dedup_window_ms ORDER BY expires_at LIMIT most);
    END IF;
    EXIT WHEN cardinality(doomed) >= most;
  END LOOP;
  DELETE FROM moonbean.messages WHERE ctid = ANY (doomed);
  DELETE FROM moonbean.dedup WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM moonbean.dedup WHERE sent_at < now - dedup_window_ms ORDER BY sent_at LIMIT most));
  GET DIAGNOSTICS deleted = ROW_COUNT;
  RETURN deleted = most OR cardinality(doomed) >= most;
END $$;

DO $$
DECLARE
  name text;
BEGIN
  FOREACH name IN ARRAY '{attach,detach,exchange,waits,finish,adopt,sweep}'::text[] LOOP
    EXECUTE format('ALTER FUNCTION moonbean.%I SET enable_seqscan = off SET enable_bitmapscan = off'
                   ' SET enable_hashjoin = off SET enable_mergejoin = off SET enable_sort = off SET jit = off'
                   ' SET plan_cache_mode = force_generic_plan SET standard_conforming_strings = on', name);
  END LOOP;
END $$;
