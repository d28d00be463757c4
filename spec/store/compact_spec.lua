local Host = require("spec.support.host")
local disk = require("spec.torture.disk")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")
local uv = require("luv")

local MIB = 1024 * 1024
local NOTES = "SELECT group_concat(rowid || ':' || text) FROM notes"

describe("moonbean compact", function()
  local host

  -- 20 MiB of free pages, before a message that waits, 2 MiB of rows and rowids with gaps.
  local function start(wrapper)
    host = Host.start({
      wrapper = wrapper,
      listeners = {
        log = listeners.script({ destinationLookup = "in" }, 'ctx.db:exec("INSERT INTO log VALUES (?)", message.body)',
          'migrations = { log = "CREATE TABLE log (entry); CREATE TABLE notes (text); CREATE TABLE filler (x)" }'),
      },
    })
    for _ = 1, 40 do
      host:send("backlog", ("x"):rep(MIB / 2))
    end
    host:send("waiting", "kept")
    host:query([[INSERT INTO notes (rowid, text) VALUES (7, 'a'), (900, 'b'); PRAGMA user_version = 5;
      INSERT INTO filler SELECT zeroblob(2000) FROM generate_series(1, 1000)]])
    assert.equal(40, host:json({ "purge", "backlog" }).count)
  end

  local function size()
    return uv.fs_stat(host.db).size
  end

  local function assert_intact()
    assert.equal("7:a,900:b", host:value(NOTES))
    assert.same({ "ok", 5, "wal" },
      { host:value("PRAGMA integrity_check"), host:value("PRAGMA user_version"), host:value("PRAGMA journal_mode") })
    assert.equal("kept", listeners.browse(host, "waiting")[1].body)
    assert.is_nil(uv.fs_stat(host.db .. "-compact"))
    host:send("other", "x")
  end

  it("gives the space back and keeps every rowid, and then has nothing to do", function()
    start()
    local reply = host:json({ "compact" })
    assert.is_true(reply.beforeBytes > 20 * MIB and reply.afterBytes < 3 * MIB)
    assert.same({ reply.afterBytes, 0 }, { size(), reply.pendingBytes })
    assert.matches("no space worth giving back", host:command({ "compact" }).stdout)
    assert_intact()
    host:restart()
    assert_intact()
  end)

  it("loses nothing that producers or another program write meanwhile #concurrent", function()
    start()
    local lines = ("x\n"):rep(3000)
    local script = host:write("outside.sql", ".timeout 20000\n" .. ("INSERT INTO log VALUES ('outside');\n"):rep(1500))
    local outside = system.spawn({ "sqlite3", "-bail", host.db, ".read " .. script })
    local producer = host:spawn({ "send", "in", "--lines", host:write("lines", lines) })
    host:eventually(function() return host:command({ "compact" }).status == 0 end)
    assert.same({ 0, 0 }, { outside:wait(60), producer:wait(60) })
    host:eventually(function() return host:depth("in") == 0 and size() < 5 * MIB end)
    assert.equal(4500, host:value("SELECT count(*) FROM log"))
    assert_intact()
  end)

  it("leaves the shrinking until a reader has finished", function()
    start()
    local reader = system.spawn({ "sqlite3", host.db, "BEGIN", "SELECT count(*) FROM notes", ".shell touch reading",
      ".shell while [ ! -e done -a -e reading ]; do sleep 0.05; done" }, { cwd = host.dir })
    host:eventually(function() return uv.fs_stat(host.dir .. "/reading") end)
    assert.matches("when the read transactions that are open have ended", host:command({ "compact" }).stdout)
    host:write("done", "")
    reader:wait()
    host:eventually(function() return size() < 3 * MIB end)
    assert_intact()
  end)

  it("refuses when there is no room for it, and survives a disk that fills", function()
    start(disk.wrapper())
    for state, reason in pairs({ low = "needs %d+ MiB of free disk space", full = "disk" }) do
      disk.set(host, state, true)
      local result = host:command({ "compact" })
      assert.equal(1, result.status)
      assert.matches("cannot compact the database: .*" .. reason, result.stderr)
      disk.set(host, state, false)
    end
    -- The host measures the disk only now and then.
    host:eventually(function() host:send("other", "x") end)
    assert_intact()
  end)

  it("loses nothing to a power cut at any of its syncs, and clears its copy away", function()
    math.randomseed(3)
    local cuts = 0
    for nth = 1, 4 do
      start(disk.wrapper())
      disk.plan(host, "cut", nth)
      cuts = cuts + host:command({ "compact" }).status
      host:kill()
      os.remove(host.dir .. "/disk.cut")
      disk.cut_power(host, 0.5)
      host:restart()
      assert_intact()
    end
    assert.is_true(cuts > 0)
  end)
end)
