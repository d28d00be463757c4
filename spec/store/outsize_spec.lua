-- One message must never stop the host, however much it asks of the disk.
local Host = require("spec.support.host")
local program = require("spec.support.program")
local recorder = require("spec.support.recorder")
local system = require("spec.support.system")

local MIB = 1024 * 1024

local function listener(handler, activation)
  return ([[return {
    activationConfig = { destinationLookup = "a", maxDeliveries = 3, redeliveryDelay = 10, %s
      timeout = "5m", writerTimeout = "5m" },
    migrations = { a = "CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, x)" },
    onMessage = function(message, ctx) %s end,
  }]]):format(activation or "", handler)
end

local function assert_dead_lettered(host, cause)
  recorder.await_status(host, "a", { depth = 0, deadLettered = 1, failed = 2 })
  program.contains(recorder.api(host, "dlq/list", { queue = "DLQ.a" }).groups[1].reason, cause)
  host:eventually(function() host:send("b", "goes on") end)
  recorder.await_status(host, "b", { depth = 0, failed = 0 })
end

describe("a table that has run out of ids", function()
  for mode, activation in pairs({ REQUIRED = "", NOT_SUPPORTED = 'transactionAttribute = "NOT_SUPPORTED",' }) do
    it("fails only its own message under " .. mode, function()
      local insert = 'ctx.db:exec("INSERT INTO t (id) VALUES (?)", message:json().id)'
      local host = Host.start({ listeners = { a = listener(insert, activation), b = program.recorder("b") } })
      host:send_all({ { "b", "before" }, { "a", '{"id":9223372036854775807}' }, { "a", "{}" }, { "b", "after" } })
      assert_dead_lettered(host, "no rowid left")
      assert.same({ "after", "before", "goes on" }, host:column("SELECT body FROM seen ORDER BY body"))
      program.lacks(host:log(), "the database is failing")
    end)
  end
end)

describe("work that is larger than the free disk", function()
  local function start_on_small_disk(mebibytes, reserve, handler)
    local mount = ('mount -t tmpfs -o size=%dm tmpfs data && exec "$@"'):format(mebibytes)
    local host = Host.new({
      wrapper = { "unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh" },
      listeners = { a = listener(handler), b = program.recorder("b") },
      config = { diskReserve = reserve * MIB },
    })
    system.make_directory(host.dir .. "/data")
    host.db = host.dir .. "/data/moonbean.db"
    return host:restart()
  end

  local ROWS = "WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c WHERE i < ?) "
  local INSERT = ('ctx.db:exec("%sINSERT INTO t (x) SELECT zeroblob(1e5) FROM c", 10 * message.body)'):format(ROWS)

  for name, case in pairs({
    ["one statement"] = { disk = 48, reserve = 16, mebibytes = 80, INSERT },
    ["rows that fit in the WAL but not in the file too"] = { disk = 48, reserve = 16, mebibytes = 35, INSERT },
    ["rows that stay in the cache until their commit"] = { disk = 5, reserve = 0, mebibytes = 6, INSERT },
    ["many statements whose errors are caught"] = { disk = 48, reserve = 16, mebibytes = 80,
      'for _ = 1, message.body do pcall(ctx.db.exec, ctx.db, "INSERT INTO t (x) VALUES (zeroblob(1e6))") end' },
    ["a sort"] = { disk = 48, reserve = 16, mebibytes = 80,
      ('ctx.db:value("%sSELECT count(DISTINCT randomblob(1e5)) FROM c", 10 * message.body)'):format(ROWS) },
    sends = { disk = 48, reserve = 16, mebibytes = 30,
      'for _ = 1, message.body do ctx:send("c", ("x"):rep(1e6)) end' },
  }) do
    it("costs its message its attempts: " .. name, function()
      local host = start_on_small_disk(case.disk, case.reserve, case[1])
      -- With no reserve, the first try fails the commit that would have confirmed it.
      host:eventually(function() host:send("a", tostring(case.mebibytes)) end)
      assert_dead_lettered(host, "free on the database's disk")
      if case.reserve > 0 then program.lacks(host:log(), "ERROR the database") end
      host:send("a", "1")
      recorder.await_status(host, "a", { acknowledged = 1 })
    end)
  end

  it("is refused alone when a producer sends it", function()
    local host = start_on_small_disk(20, 4, "")
    local status, answer = host:request("POST", "/queue/c", ("x"):rep(15 * MIB))
    assert.equal(507, status)
    program.contains(answer, "free on the database's disk")
    host:send("b", "goes on")
    program.lacks(host:log(), "the database is failing")
  end)
end)
