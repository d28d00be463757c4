-- A host whose listeners each record every message that they commit, in a table with no unique key:
--
--   STOMP, SQL -> in -> /topic/events.* -> all -> moonbean_outbox -> last (maxDepth 200)
--                  \-> DLQ.in -> dead  \-> picked (a selector)
--
-- Every message has a group. Handlers fail and snooze at random, after doing their work.
local Host = require("spec.support.host")
local Producer = require("spec.torture.producer")
local json = require("dkjson")
local system = require("spec.support.system")

local Pipeline = {}
Pipeline.__index = Pipeline

local LISTENER = [[
-- version %d
local migrations = {
  ["0"] = "CREATE TABLE hops (stage, source, n, grp); CREATE TABLE migrated (version);"
    .. "CREATE TABLE written (n INTEGER PRIMARY KEY)",
}
for version = 1, %d do migrations["v" .. version] = "INSERT INTO migrated VALUES (" .. version .. ")" end
return {
  migrations = migrations,
  activationConfig = { %s, maxDeliveries = 10000, redeliveryDelay = 1, maxRedeliveryDelay = 5 },
  onMessage = function(message, ctx)
    local item = message:json()
    if math.random() < 0.002 then ctx:sleep(1) end
    ctx.db:exec("INSERT INTO hops VALUES (?, ?, ?, ?)", %q, item.source, item.n, message.groupId)
    %s
    if math.random() < 0.01 then error("a passing failure") end
    if math.random() < 0.005 then ctx:snooze(1) end
  end,
}]]

-- `wants` picks the messages that must reach the stage.
local STAGES = {
  {
    name = "in",
    wants = "n % 101 <> 0",
    activation = 'destinationLookup = "in"',
    work = [[
      ctx:send("/topic/events." .. item.source, message.body, { groupId = message.groupId, properties = item })
      if item.n % 101 == 0 then return ctx:reject("unwanted") end]],
  },
  { name = "dead", wants = "n % 101 = 0", activation = 'destinationLookup = "DLQ.in"' },
  {
    name = "all",
    wants = "n % 101 <> 0",
    activation = 'destinationLookup = "/topic/events.#"',
    work = [[
      ctx.db:exec("INSERT INTO moonbean_outbox (destination, body, headers)"
        .. " VALUES ('last', ?, json_object('JMSXGroupID', ?))", message.body, message.groupId)]],
  },
  {
    name = "picked",
    wants = "n % 101 <> 0 AND source = 'sql'",
    activation = [[destinationLookup = "/topic/events.*", messageSelector = "source = 'sql'"]],
  },
  { name = "last", wants = "n % 101 <> 0", activation = 'destinationLookup = "last"' },
}

function Pipeline:write_listener(stage)
  local migrations = stage.name == "in" and self.migrations or 0
  local source = LISTENER:format(self.reloads, migrations, stage.activation, stage.name, stage.work or "")
  -- Renamed into place, so that a reload never reads half of it.
  assert(os.rename(self.host:write("draft", source), ("%s/%s.lua"):format(self.host.listeners_dir, stage.name)))
end

--- Takes Host's `wrapper`. Fields: `host`, which has yet to start, `producer`, and `padding`, the
--- bytes that are added to each body.
function Pipeline.new(wrapper)
  local self = setmetatable({ reloads = 0, migrations = 0, padding = 0 }, Pipeline)
  self.host = Host.new({ wrapper = wrapper, config = { destinations = { last = { maxDepth = 200 } } } })
  for _, stage in ipairs(STAGES) do
    self:write_listener(stage)
  end
  self.producer = Producer.new(self.host, function(n)
    local padding = (" "):rep(self.padding + (n % 97 == 0 and 9000 or n % 200))
    return ("destination:in\nJMSXGroupID:g%d\n"):format(n % 31), ('{"source":"stomp","n":%d}%s'):format(n, padding)
  end)
  return self
end

--- Changes one listener, now and then with a new migration, and asks for a reload without waiting.
function Pipeline:reload()
  self.reloads = self.reloads + 1
  local stage = STAGES[math.random(#STAGES)]
  self.migrations = self.migrations + (stage.name == "in" and 1 or 0)
  self:write_listener(stage)
  self.host:signal("HUP")
end

--- Starts writer.py. Returns a function that stops it and returns what it printed.
function Pipeline.start_writer(host, destination, pause_seconds)
  local writer = system.spawn({ "python3", "spec/torture/writer.py", host.db, destination, tostring(pause_seconds) })
  host:eventually(function() return host:value("SELECT count(*) FROM written") > 0 end)
  return function()
    writer:signal("TERM")
    assert(writer:wait() == 0, writer:stderr())
    return (json.decode(writer:stdout()))
  end
end

--- Waits until no message is left anywhere.
function Pipeline:drain()
  local host, hops = self.host, "SELECT max(rowid) FROM hops"
  host:eventually(function()
    local before = host:value(hops)
    for _, destination in ipairs(host:status().destinations) do
      assert(destination.depth == 0, json.encode(destination))
    end
    return host:value("SELECT count(*) FROM moonbean_outbox") == 0 and host:depth("last") == 0
      and host:value(hops) == before
  end, 60 + self.producer.sent / 5000)
end

local CHECKS = {
  { "lost", "SELECT * FROM expected EXCEPT SELECT stage, source, n FROM hops" },
  { "applied twice", "SELECT stage, source, n FROM hops GROUP BY 1, 2, 3 HAVING count(*) > 1" },
  { "never sent", "SELECT stage, source, n FROM hops EXCEPT SELECT * FROM expected" },
  {
    "out of order",
    [[SELECT * FROM (SELECT *, lag(n) OVER (PARTITION BY stage, grp ORDER BY rowid) AS previous FROM hops)
      WHERE previous > n]],
  },
  { "migrated twice", "SELECT version FROM migrated GROUP BY 1 HAVING count(*) > 1" },
  { "corrupt", "SELECT * FROM pragma_integrity_check WHERE integrity_check <> 'ok'" },
}

--- Lets the running host finish, then raises unless each message took effect once at each of its
--- stages, in its group's order. Returns how many messages there were.
function Pipeline:verify()
  self.producer:finish()
  self:drain()
  local stages = {}
  for index, stage in ipairs(STAGES) do
    stages[index] = ("SELECT '%s', source, n FROM sent WHERE %s"):format(stage.name, stage.wants)
  end
  local prelude = ([[WITH
    sent (source, n) AS (SELECT 'stomp', value FROM generate_series(1, %d) UNION ALL SELECT 'sql', n FROM written),
    expected (stage, source, n) AS (%s) ]]):format(self.producer.sent, table.concat(stages, " UNION ALL "))
  for _, check in ipairs(CHECKS) do
    local rows = self.host:query(prelude .. check[2] .. " LIMIT 10")
    assert(#rows == 0, ("%s: %s"):format(check[1], json.encode(rows)))
  end
  return self.producer.sent + self.host:value("SELECT count(*) FROM written")
end

return Pipeline
