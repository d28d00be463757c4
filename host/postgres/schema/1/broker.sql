-- PostgreSQL as a broker: its tables. Times are epoch milliseconds on the server's clock.

CREATE FUNCTION moonbean.now_ms() RETURNS bigint LANGUAGE sql
  RETURN (pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) * 1000)::bigint;

-- A place is a lane in its top byte, and a serial number below. Lanes 0 to 9 are the priorities,
-- highest first, and lane 10 holds what is delayed. So places sort in delivery order.
CREATE SEQUENCE moonbean.serials;
CREATE FUNCTION moonbean.place(lane int, serial bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
  RETURN (lane::bigint << 56) + serial;
CREATE FUNCTION moonbean.new_place(priority int, delayed boolean) RETURNS bigint LANGUAGE sql
  RETURN moonbean.place(CASE WHEN delayed THEN 10 ELSE 9 - priority END,
                        pg_catalog.nextval('moonbean.serials'));

-- A message is inserted and later deleted. Taking it does not write to its row.
CREATE TABLE moonbean.messages (
  place bigint NOT NULL,
  sent_at bigint NOT NULL,
  due_at bigint,
  expires_at bigint,
  group_hash bigint,
  id uuid NOT NULL,
  attempts int NOT NULL DEFAULT 0,    -- deliveries that have failed
  deaths smallint NOT NULL DEFAULT 0, -- hosts that have died holding it
  priority smallint NOT NULL,
  is_text boolean,
  queue text COLLATE "C" NOT NULL,
  topic text,
  headers jsonb,        -- from moonbean.send, with every value as text
  record bytea,         -- from a host: its own encoding of all but the body
  timer_key bytea,      -- of the timer that sent it, which can withdraw it
  unwanted_by bigint[], -- the selectors that have passed over it
  body bytea NOT NULL,
  PRIMARY KEY (queue, place)
);
CREATE INDEX ON moonbean.messages (queue, due_at, place) WHERE place >= 10::bigint << 56;
CREATE INDEX ON moonbean.messages (queue, expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX ON moonbean.messages (timer_key) WHERE timer_key IS NOT NULL;

-- The queues that have had a consumer, and the subscriptions to topics.
CREATE TABLE moonbean.queues (
  name text COLLATE "C" PRIMARY KEY,
  topic text COLLATE "C",
  pattern text, -- a regular expression, if the topic has wildcards
  until bigint  -- when a non-durable subscription ends, unless a consumer is still there
);

-- Each link that takes from a queue, and what it holds. All of that is one lease.
-- One with a negative id has no link, and keeps suspect messages aside for a while.
CREATE TABLE moonbean.holders (
  id bigint PRIMARY KEY,
  queue text COLLATE "C" NOT NULL,
  host text NOT NULL,
  listener text NOT NULL,
  selector bigint,
  in_order boolean NOT NULL, -- it takes nothing while the listener holds something elsewhere
  lease bigint NOT NULL,
  since bigint NOT NULL, -- when its link last connected
  until bigint NOT NULL,
  wary boolean NOT NULL DEFAULT false, -- what it took last may kill its host
  -- For each lane, a serial number before which there is nothing that it could take. Searches start
  -- there, and so never wade through rows that are deleted and cannot be vacuumed yet.
  floors bigint[] NOT NULL DEFAULT array_fill(0, ARRAY[10]),
  -- Serial numbers do not commit in order. No message up to `settled` can still appear, nor up to
  -- `drawn` once the transactions in `senders` have ended.
  settled bigint NOT NULL DEFAULT 0,
  drawn bigint NOT NULL DEFAULT 0,
  drawn_at bigint NOT NULL DEFAULT 0,
  senders text[] NOT NULL DEFAULT '{}',
  held bigint[] NOT NULL DEFAULT '{}',    -- places
  groups bigint[] NOT NULL DEFAULT '{}',  -- beside `held`: each one's group_hash, or 0
  retrying bigint[] NOT NULL DEFAULT '{}' -- those of `held` that have had to wait for a retry
);
CREATE INDEX ON moonbean.holders (queue);
ALTER TABLE moonbean.holders ALTER held SET STORAGE EXTERNAL, ALTER groups SET STORAGE EXTERNAL,
  ALTER retrying SET STORAGE EXTERNAL;

-- The hosts that have a queue of sends for their own store.
CREATE TABLE moonbean.hosts (
  queue text COLLATE "C" PRIMARY KEY,
  listeners text[],
  until bigint NOT NULL
);

-- The latest sends that a host's store has taken, by the first one's id, until it has said so.
CREATE TABLE moonbean.receipts (
  queue text COLLATE "C" PRIMARY KEY,
  first_id bytea NOT NULL,
  given_at bigint NOT NULL
);

CREATE TABLE moonbean.dedup (
  key bytea PRIMARY KEY, -- a digest of the destination and the dedup id
  sent_at bigint NOT NULL
);
CREATE INDEX ON moonbean.dedup (sent_at);

-- Vacuum comes after so many deletions, however long the backlog, and is not throttled.
ALTER TABLE moonbean.messages SET (autovacuum_vacuum_scale_factor = 0.01,
  autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_delay = 0);
-- No plan rests on these, and ANALYZE would read and sort them every minute.
ALTER TABLE moonbean.messages ALTER body SET STATISTICS 0, ALTER record SET STATISTICS 0,
  ALTER headers SET STATISTICS 0, ALTER id SET STATISTICS 0;
ALTER TABLE moonbean.holders SET (autovacuum_vacuum_cost_delay = 0);
ALTER TABLE moonbean.dedup SET (autovacuum_vacuum_scale_factor = 0.05);

-- The queues that hold messages and start with this, at one probe of the index for each.
CREATE FUNCTION moonbean.queue_names(prefix text) RETURNS SETOF text LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off AS $$
DECLARE
  name text := prefix;
BEGIN
  LOOP
    SELECT queue INTO name FROM moonbean.messages WHERE queue > name ORDER BY queue LIMIT 1;
    EXIT WHEN name IS NULL OR NOT starts_with(name, prefix);
    RETURN NEXT name;
  END LOOP;
END $$;
