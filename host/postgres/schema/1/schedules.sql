-- The schedules that hosts share. Times are epoch seconds on the server's clock, so that no host's
-- clock matters.
CREATE TABLE moonbean.schedules (
  name text COLLATE "C",
  destination text COLLATE "C",
  -- When each version of its times was first seen. Hosts differ while an edit reaches them.
  since jsonb NOT NULL DEFAULT '{}',
  fired_at bigint NOT NULL DEFAULT 0,
  PRIMARY KEY (name, destination)
);

-- Fires the schedule if `due` has come, and it has still only reached `known`, from which the host
-- worked that out. Returns the time that it has reached afterwards.
CREATE FUNCTION moonbean.advance_schedule(schedule text, target text, times text, known bigint,
                                          due bigint, body bytea, headers jsonb,
                                          OUT reached bigint, OUT now_ms bigint)
LANGUAGE plpgsql AS $$
DECLARE
  s moonbean.schedules;
  now bigint;
BEGIN
  INSERT INTO moonbean.schedules VALUES (schedule, target) ON CONFLICT DO NOTHING;
  SELECT * INTO STRICT s FROM moonbean.schedules WHERE name = schedule AND destination = target FOR UPDATE;
  now_ms := moonbean.now_ms();
  now := now_ms / 1000;
  -- It ran that far ahead while the server's clock was wrong.
  IF greatest((s.since ->> times)::bigint, s.fired_at) > now + 2 * 86400 THEN
    s.since := '{}';
    s.fired_at := 0;
  END IF;
  IF s.since ->> times IS NULL THEN
    s.since := s.since || jsonb_build_object(times, now);
  ELSIF greatest((s.since ->> times)::bigint, s.fired_at) = known AND due <= now THEN
    s.fired_at := now;
    PERFORM moonbean.enqueue(target, body, NULL, NULL, headers);
  END IF;
  UPDATE moonbean.schedules SET since = s.since, fired_at = s.fired_at
  WHERE name = schedule AND destination = target AND (since, fired_at) <> (s.since, s.fired_at);
  reached := greatest((s.since ->> times)::bigint, s.fired_at);
END $$;
