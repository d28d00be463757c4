-- Messages from outside brokers that have taken effect. A key stands for a listener and a message.
CREATE TABLE moonbean.inbox (
  key bytea PRIMARY KEY,
  listener bigint NOT NULL,
  at timestamptz NOT NULL DEFAULT now(),
  rejection bytea -- why its batch set it aside. Such a key is not the one that finishes it
);
CREATE INDEX ON moonbean.inbox (listener, at);

-- How far each listener's part of the inbox may be pruned.
CREATE TABLE moonbean.inbox_horizons (
  listener bigint PRIMARY KEY,
  horizon timestamptz NOT NULL,
  moved_at timestamptz NOT NULL
);

-- Messages from a host's own store that have taken effect, until that store has recorded it.
CREATE TABLE moonbean.ledger (
  store bigint NOT NULL,
  entry bigint NOT NULL,
  queue bigint NOT NULL,
  keys bytea NOT NULL,
  PRIMARY KEY (store, entry)
);
ALTER TABLE moonbean.ledger ALTER keys SET STORAGE EXTERNAL;

-- The keys of ctx:once, as SHA-256 digests.
CREATE TABLE moonbean.once (
  listener text NOT NULL,
  key bytea NOT NULL,
  expires_at timestamptz,
  PRIMARY KEY (listener, key)
);
CREATE INDEX ON moonbean.once (expires_at) WHERE expires_at IS NOT NULL;
