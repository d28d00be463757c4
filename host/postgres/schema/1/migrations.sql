-- The listeners' migrations that have been applied.
CREATE TABLE moonbean.migrations (
  name text PRIMARY KEY,
  text text NOT NULL,
  applied_at timestamptz NOT NULL DEFAULT now()
);
