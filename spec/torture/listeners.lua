-- The listeners of a scenario. Each records every message that it commits, in a table with no unique key:
--
--   ways in -> (entry) -> in -> /topic/events.* -> all -> moonbean_outbox -> last (maxDepth 200) -> (an outlet)
--                          \-> DLQ.in -> dead  \-> picked, slow, blocking, writing, limited, guarded, batched, sorted
--                                            \-> relaying -> relayed (all these by selectors)
--                                            \-> timing -> (a timer) -> timed
--                                            \-> stepping
--
-- Every message has a group. Handlers fail and snooze at random, after doing their work.
local pretty = require("pl.pretty")

local listeners = {}

local ACCEPTED = "n % 101 <> 0"

local function sample(name, remainder, stage)
  stage.name, stage.wants = name, ("%s AND n %% 64 = %d"):format(ACCEPTED, remainder)
  stage.activation = { destinationLookup = "/topic/events.*", messageSelector = "sample = " .. remainder,
    maxSession = stage.sessions }
  for key, value in pairs(stage.settings or {}) do
    stage.activation[key] = value
  end
  return stage
end

--- `wants` picks the messages that must reach the stage. `before` and `after` run around its record.
listeners.STAGES = {
  {
    name = "in",
    wants = ACCEPTED,
    activation = { destinationLookup = "in" },
    after = [[
      ctx:send("/topic/events." .. item.source, message.body,
        { groupId = message.groupId, properties = { sample = item.n % 64, tenant = item.n % 5 } })
      if item.n % 101 == 0 then return ctx:reject("unwanted") end]],
  },
  { name = "dead", wants = "NOT " .. ACCEPTED, activation = { destinationLookup = "DLQ.in" } },
  {
    name = "all",
    wants = ACCEPTED,
    activation = { destinationLookup = "/topic/events.#" },
    after = [[
      ctx.db:exec("INSERT INTO moonbean_outbox (destination, body, headers)"
        .. " VALUES ('last', ?, json_object('JMSXGroupID', ?))", message.body, message.groupId)]],
  },
  {
    name = "last",
    wants = ACCEPTED,
    activation = { destinationLookup = "last" },
    after = [[
      if ctx.settings.outlet and item.n % 4 == 0 then
        ctx:send(ctx.settings.outlet, item, { connection = "outlet" })
      end]],
  },
  sample("picked", 1, {}),
  sample("slow", 2, { sessions = 16, before = "ctx:sleep(math.random(20, 200))" }),
  sample("blocking", 3, { sessions = 8, before = "ctx.http:request({ url = ctx.settings.peer })" }),
  sample("writing", 4, {
    after = [[ctx.db:value("WITH RECURSIVE r (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM r LIMIT 5000)"
      .. " SELECT max(i) FROM r")]],
  }),
  sample("limited", 5, {
    settings = { limitKey = "tenant", rateLimit = "500/s", rateBurst = 2, maxSessionPerKey = 2 },
    after = "if math.random() < 0.05 then ctx:backOff(math.random(20)) end",
  }),
  sample("guarded", 6, {
    settings = { rateLimit = "2000/s", circuitBreaker = { failures = 2, pause = "5ms" } },
    after = [[
      assert(math.random() < 0.8, "a failure that often comes twice")
      if math.random() < 0.02 then ctx:backOff("0.01") end]],
  }),
  sample("batched", 7, { settings = { batchSize = 16, batchWait = 2 } }),
  sample("sorted", 8, {
    settings = { batchSize = 16, batchWait = 2, batchKey = "tenant", limitKey = "tenant", rateLimit = "500/s" },
    after = "if math.random() < 0.01 then ctx:backOff(math.random(20)) end",
  }),
  sample("relaying", 9, { settings = { outgoing = "relayed" } }),
  { name = "relayed", wants = ACCEPTED .. " AND n % 64 = 9", activation = { destinationLookup = "relayed" } },
  -- Nobody consumes the decoys, so the host drains only if each is withdrawn, before or after it falls due.
  sample("timing", 10, {
    after = [[
      local key = item.source .. " " .. item.n
      ctx:schedule("decoy " .. key, math.random(0, 10), "decoys", "")
      ctx:schedule(key, 0, "decoys", "")
      ctx:schedule(key, 5, "timed", message.body, { groupId = message.groupId })]],
  }),
  {
    name = "timed",
    wants = ACCEPTED .. " AND n % 64 = 10",
    activation = { destinationLookup = "timed" },
    after = [[ctx:cancel("decoy " .. item.source .. " " .. item.n)]],
  },
  -- The file has each result that a step has returned. A group's once key comes and goes with its row.
  sample("stepping", 11, {
    sessions = 8,
    before = [[
      local token = ctx:step("draw", function() return math.random(2 ^ 30) end)
      local file = assert(io.open("tokens", "a"))
      file:write(message.id, "|", token, "\n")
      file:close()
      assert(math.random() < 0.7, "a failure after the step")]],
    after = [[
      local claimed = ctx:once(item.group)
      if claimed ~= (ctx.db:exec("INSERT OR IGNORE INTO claims VALUES (?)", item.group) == 1) then
        ctx:reject("the once key and its row disagree")
      elseif not claimed then
        ctx:forget(item.group)
        ctx.db:exec("DELETE FROM claims WHERE grp = ?", item.group)
      end]],
  }),
}

--- The messages that must leave by an outlet.
listeners.FORWARDED = ACCEPTED .. " AND n % 4 = 0"

--- The stage that takes a way's messages to `in`.
function listeners.entry(name, way)
  return {
    name = name,
    wants = ("source = '%s'"):format(name),
    activation = way.entry,
    before = way.repeats and [[
      if not ctx:once(item.n) then return ctx.db:exec("INSERT INTO repeats VALUES (?, ?)", item.source, item.n) end]],
    after = [[ctx:send("in", message.body, { groupId = item.group })]],
  }
end

local SOURCE = [[
-- version %d
local migrations = {
  ["0"] = "CREATE TABLE hops (stage, source, n, grp); CREATE TABLE repeats (source, n);"
    .. " CREATE TABLE claims (grp PRIMARY KEY); CREATE TABLE migrated (version)",
}
for version = 1, %d do migrations["v" .. version] = "INSERT INTO migrated VALUES (" .. version .. ")" end
local activation = %s
activation.maxDeliveries, activation.redeliveryDelay, activation.maxRedeliveryDelay = 10000, 1, 5

local function handle(message, ctx, first)
  local item = message:json()
  if first and math.random() < 0.002 then ctx:sleep(1) end
  %s
  ctx.db:exec("INSERT INTO hops VALUES (?, ?, ?, ?)", %q, item.source, item.n, item.group)
  %s
  if math.random() < 0.01 then error("a passing failure") end
  if math.random() < 0.005 then ctx:snooze(1) end
end

local function onMessage(message, ctx)
  handle(message, ctx, true)
  if activation.outgoing then return message.body, { groupId = message.groupId } end
end

local function onMessages(messages, ctx)
  for index, message in ipairs(messages) do handle(message, ctx, index == 1) end
end

return {
  migrations = migrations,
  activationConfig = activation,
  onMessage = not activation.batchSize and onMessage or nil,
  onMessages = activation.batchSize and onMessages,
}]]

--- Writes a stage's listener. It is renamed into place, so that a reload never reads half of it.
function listeners.write(host, stage, version, migrations)
  local source = SOURCE:format(version or 0, migrations or 0, pretty.write(stage.activation), stage.before or "",
    stage.name, stage.after or "")
  assert(os.rename(host:write("draft", source), ("%s/%s.lua"):format(host.listeners_dir, stage.name)))
end

return listeners
