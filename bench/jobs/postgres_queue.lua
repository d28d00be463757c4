-- How soon a message in PostgreSQL reaches its handler, and what a long transaction does to that.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local system = require("spec.support.system")
local trial = require("bench.trial")

local HANDLER = [[
  ctx.db:write("INSERT INTO waits SELECT 1000 * extract(epoch FROM clock_timestamp() - ?::timestamptz)", message.body)]]
local SEND = "SELECT count(moonbean.send('orders', clock_timestamp()::text)) FROM generate_series(1, $1::int)"
local SAMPLES, BURST, BURSTS = 200, 100000, 4

-- With `long`, nothing that the bursts leave behind can be vacuumed.
local function pick_up(long)
  local db = Postgres.start({ durable = true }):database()
  db.connection.lease = nil
  local host = Host.new({ config = { connections = { shop = db.connection } }, listeners = { orders = trial.listener({
    config = { connectionFactoryLookup = "shop", dataSourceLookup = "shop" },
    handler = HANDLER,
    migrations = { ["001"] = "CREATE TABLE waits (ms float8)" },
  }) } })
  trial.time_start(host)
  local session, burst, rate = db:session(), trial.size(BURST), nil
  if long then db:session():query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()") end
  for round = 1, BURSTS do
    session:query(SEND, burst)
    local started = system.now()
    rate = burst / (trial.await_handled(host, round * burst) - started)
  end
  session:query("TRUNCATE waits")
  local samples = trial.size(SAMPLES)
  for sample = 1, samples do
    system.sleep(0.03 + sample % 7 / 1000)
    session:query(SEND, 1)
  end
  trial.await_handled(host, BURSTS * burst + samples)
  local figures = session:query([[SELECT count(*), percentile_cont(0.5) WITHIN GROUP (ORDER BY ms) AS p50,
    percentile_cont(0.99) WITHIN GROUP (ORDER BY ms) AS p99 FROM waits]])[1]
  trial.expect("rows", samples, figures.count)
  return { rate = rate, p50 = figures.p50, p99 = figures.p99 }
end

local usual = trial.define("postgres-pick-up", pick_up, false)
local held_back = trial.define("postgres-pick-up-long", pick_up, true)

return {
  {
    name = "postgres-queue",
    title = "From `moonbean.send` to an idle host's handler",
    { "Median", usual, "p50", "ms" },
    { "99th percentile", usual, "p99", "ms" },
    { "99th percentile, 400,000 messages into a long transaction", held_back, "p99", "ms" },
    { "Draining the last 100,000 of those", held_back, against = { "with none open", usual } },
  },
}
