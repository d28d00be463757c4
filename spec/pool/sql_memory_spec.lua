local Host = require("spec.support.host")
local disk = require("spec.torture.disk")
local listeners = require("spec.support.listeners")

-- 120 MB of distinct text.
local ROWS = [[WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c WHERE i < 60000),
  t(x) AS NOT MATERIALIZED (SELECT printf('%02000d', i * 7919 % 60013) FROM c)]]
local GROUPS = ROWS .. " SELECT count(*) AS n FROM (SELECT count(*) FROM t GROUP BY x)"

local function start(options)
  options = options or {}
  options.listeners = {
    probe = listeners.probe({ destinationLookup = "in", memoryLimit = "16MiB", writerTimeout = "30s" }),
  }
  return Host.start(options)
end

local function call(method, sql)
  return ("return ctx.db:%s([[%s]])[1].n"):format(method, sql)
end

describe("SQL under a memoryLimit of 16 MiB", function()
  for _, method in ipairs({ "peek", "query" }) do
    it(method .. " spills what it can, and fails the message for the rest #resources", function()
      local host = start()
      for _, sql in ipairs({
        GROUPS,
        ROWS .. " SELECT count(DISTINCT x) AS n FROM t",
        ROWS .. ", m AS MATERIALIZED (SELECT x FROM t) SELECT count(x) AS n FROM m",
      }) do
        assert.equal(60000, listeners.run(host, "in", call(method, sql)))
      end
      for _, sql in ipairs({
        ROWS .. " SELECT length(group_concat(x)) AS n FROM t",
        ROWS .. " SELECT length(json_group_array(x)) AS n FROM t",
        ROWS .. " SELECT x FROM t",
        -- Many values, none of them large.
        "SELECT " .. ("randomblob(90000), "):rep(1500) .. "1 AS n",
      }) do
        assert.matches("memoryLimit of 16777216 bytes", (listeners.fail(host, "in", call(method, sql))))
      end
      assert.equal(1, listeners.run(host, "in", call(method, "SELECT 1 AS n")))
      -- Any of them would take more than this in memory. The allocator keeps some from one to the next.
      assert.is_true(host.process:figure("VmHWM") < 110 * 1024, host.process:figure("VmHWM") .. " KiB")
    end)
  end

  it("raises an error that a handler can catch, and peeks again", function()
    assert.same({ "NOMEM", 1 }, listeners.run(start(), "in", [[
      local _, problem = pcall(ctx.db.peek, ctx.db, "SELECT length(randomblob(100000000))")
      return { problem.code, ctx.db:peek("SELECT 1 AS n")[1].n }]]))
  end)

  it("spills no peek into the disk's reserve", function()
    local host = start({
      config = { diskReserve = "50MiB" },
      wrapper = disk.preload(disk.tools .. "/../store/libsmall_disk.so", "DISK_BYTES=100000000"),
    })
    assert.matches("more room than the database's disk can spare", (listeners.fail(host, "in", call("peek", GROUPS))))
    assert.equal(2000, listeners.run(host, "in", call("peek", (GROUPS:gsub("i < 60000", "i < 2000")))))
  end)

  it("keeps no statement cache for each of many sessions #resources", function()
    local host = Host.start({ listeners = { many = listeners.script({ destinationLookup = "in", maxSession = 40 }, [[
      ctx:sleep(300)
      for n = 1, 50 do ctx.db:peek(("SELECT %d, length('%s')"):format(n, ("x"):rep(20000))) end
      collectgarbage()
      ctx:sleep(300)]]) } })
    local messages = {}
    for index = 1, 40 do
      messages[index] = { "in" }
    end
    host:send_all(messages)
    host:eventually(function() return host:listener("many").acknowledged == 40 end)
    assert.is_true(host.process:figure("VmHWM") < 120 * 1024, host.process:figure("VmHWM") .. " KiB")
  end)
end)
