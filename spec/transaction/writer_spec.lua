local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local stomp = require("spec.support.stomp")

local TURNS = [[migrations = { turns = "CREATE TABLE turns (listener TEXT)" }]]
local QUICK = [[ctx.db:exec("INSERT INTO turns VALUES ('quick')")]]
-- Some thousands of times the work of the quick one.
local HEAVY = [[ctx.db:exec("INSERT INTO turns VALUES ('heavy')")
  ctx.db:value("WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c LIMIT 100000) SELECT sum(i) FROM c")]]

local function paused(name, body, sessions)
  return listeners.script({ destinationLookup = name, deliveryActive = false, maxSession = sessions }, body, TURNS)
end

local function start_backlog(host, name, count)
  local messages = {}
  for index = 1, count do
    messages[index] = { name, "x" }
  end
  host:send_all(messages)
  assert.equal(200, (host:request("POST", "/api/resume?listener=" .. name, "")))
end

local function beside_heavy(body)
  local host = Host.start({ listeners = { quick = paused("quick", QUICK), heavy = paused("heavy", body, 32) } })
  start_backlog(host, "heavy", 5000)
  host:eventually(function() return host:listener("heavy").acknowledged > 4 end)
  return host
end

-- These count the neighbour's holds of the writer, which a busy machine slows down like all else.
describe("the writer #concurrent", function()
  for kind, body in pairs({ ["blocks first"] = "ctx:sleep(1) " .. HEAVY, ["starts with its SQL"] = HEAVY }) do
    it("is shared by time with a neighbour that " .. kind, function()
      local host = beside_heavy(body)
      start_backlog(host, "quick", 20000)
      host:eventually(function() return host:depth("quick") == 0 end, 60)
      host:stop(60)
      local between = host:value([[SELECT count(*) FROM turns WHERE listener = 'heavy' AND rowid BETWEEN
        (SELECT min(rowid) FROM turns WHERE listener = 'quick')
        AND (SELECT max(rowid) FROM turns WHERE listener = 'quick')]])
      assert(between < 50, between .. " of the neighbour's calls came between the quick ones")
    end)
  end

  it("is not kept from a neighbour by a quick listener that never runs out", function()
    local host = Host.start({ listeners = {
      quick = paused("quick", QUICK .. ' ctx:send("quick", "x")'),
      heavy = paused("heavy", "ctx:sleep(1) " .. HEAVY),
    } })
    start_backlog(host, "quick", 2000)
    start_backlog(host, "heavy", 8)
    host:eventually(function() return host:depth("heavy") == 0 end, 60)
    assert.is_true(host:depth("quick") > 0)
  end)

  it("goes to a commit before the sessions that wait for it", function()
    local host = beside_heavy("ctx:sleep(1) " .. HEAVY)
    local client, counts = stomp.connect(host), {}
    for index = 1, 9 do
      local before = host:listener("heavy").acknowledged
      client:send("other", "x")
      counts[index] = host:listener("heavy").acknowledged - before
    end
    table.sort(counts)
    assert(counts[5] < 16, "calls that ended during each confirm: " .. table.concat(counts, " "))
  end)

  it("lets sessions share commits, and returns from each statement only once it is committed", function()
    local host = Host.start({ listeners = {
      each = listeners.script({ destinationLookup = "each", deliveryActive = false, maxSession = 32,
        transactionAttribute = "NOT_SUPPORTED" }, [[ctx:sleep(1)
        local _, id = ctx.db:exec("INSERT INTO turns VALUES (?)", message.id)
        assert(ctx.db:peek("SELECT * FROM turns WHERE rowid = ?", id)[1].listener == message.id)]], TURNS),
      ruinous = paused("ruinous", 'ctx:sleep(1) ' .. QUICK
        .. ' ctx.db:exec("INSERT OR ROLLBACK INTO turns (rowid) SELECT max(rowid) FROM turns")'),
    } })
    start_backlog(host, "each", 2000)
    start_backlog(host, "ruinous", 100)
    host:eventually(function() return host:depth("each") == 0 end, 60)
    assert.equal(0, host:listener("each").failed)
    assert.equal(2000, host:value("SELECT count(DISTINCT listener) FROM turns"))
  end)

  it("logs a listener that holds it for long, once, with the way out", function()
    local host = Host.start({ listeners = {
      hog = listeners.script({ destinationLookup = "hog", writerTimeout = 400, maxDeliveries = 1 },
        QUICK .. " while true do end", TURNS),
    } })
    host:send_all({ { "hog", "1" }, { "hog", "2" } })
    listeners.await(host, "DLQ.hog", 2)
    local _, lines = host:log():gsub("listener hog held the database's writer for %d+ ms[^\n]*ctx.db:peek", "")
    assert.equal(1, lines)
  end)
end)
