local Host = require("spec.support.host")
local Outside = require("spec.store.outside")
local disk = require("spec.torture.disk")
local listeners = require("spec.support.listeners")
local program = require("spec.support.program")
local system = require("spec.support.system")
local uv = require("luv")

local MIB = 1024 * 1024
local LIMIT = 32 * MIB

-- Each message rewrites one row with as many random bytes as it says.
local WRITER = listeners.script({ destinationLookup = "write", maxDeliveries = 1, writerTimeout = "30s" }, [[
  ctx.db:exec("REPLACE INTO t VALUES (?, randomblob(?))", message.properties.row or 1, tonumber(message.body))
  if message.properties.fail then error("rolled back") end
]], 'migrations = { t = "CREATE TABLE t (id INTEGER PRIMARY KEY, x)" }')

describe("the size of the WAL", function()
  local function wal_bytes(host)
    return uv.fs_stat(host.db .. "-wal").size
  end

  local function write(host, bytes, headers)
    host:send("write", tostring(bytes), headers)
    host:eventually(function() return host:depth("write") == 0 end)
  end

  local function open_transaction(host)
    local outside = Outside.start(host)
    outside:run("a", "BEGIN", "SELECT count(*) FROM t")
    return outside
  end

  -- Commits never stop for long, so the readers never all see the same state.
  local function assert_emptied_under_load(host)
    local largest = 0
    host:eventually(function()
      largest = math.max(largest, wal_bytes(host))
      write(host, largest > LIMIT + MIB and 100 or 2 * MIB)
      return wal_bytes(host) < largest
    end, 60)
  end

  it("comes down by itself when a reader leaves, whom the log and the status name #concurrent", function()
    local host = Host.start({ listeners = { writer = WRITER } })
    local outside = open_transaction(host)
    for _ = 1, 10 do
      write(host, 4 * MIB)
    end
    assert.is_true(wal_bytes(host) > LIMIT)
    local culprit = ("process %d (python3) has a read transaction open"):format(outside.process.pid)
    host:await_log(culprit, 15)
    program.contains(host:status().walHeld, culprit)
    outside:run("a", "COMMIT")
    host:eventually(function() return wal_bytes(host) == 0 and not host:status().walHeld end)
    assert.equal(4 * MIB, host:value("SELECT length(x) FROM t"))
  end)

  describe("on a disk of 100 MiB", function()
    local function start(reserve)
      local library = Outside.slow_checkpoint:gsub("slow_checkpoint", "small_disk")
      return Host.start({
        listeners = { writer = WRITER },
        config = { diskReserve = reserve },
        wrapper = disk.preload(library, "DISK_BYTES=" .. 100 * MIB),
      })
    end

    local function write_until_refused(host, row_of)
      local count = 0
      host:eventually(function()
        count = count + 1
        return not pcall(write, host, MIB, { row = row_of(count) })
      end)
      assert.matches("nearly full", host:status().refusing)
    end

    for reserve, size in pairs({ ["50MiB"] = "a long WAL", ["85MiB"] = "a WAL of the usual size" }) do
      it("lets producers in again when the reader of " .. size .. " leaves", function()
        local host = start(reserve)
        local outside = open_transaction(host)
        write_until_refused(host, function() return 1 end)
        outside:run("a", "COMMIT")
        host:eventually(function() host:send("other", "x") end, 10)
      end)
    end

    it("leaves room to copy a held WAL into the database", function()
      local host = start("20MiB")
      open_transaction(host)
      write_until_refused(host, function(count) return count end)
      assert(wal_bytes(host) < 50 * MIB, "the WAL has no room to be copied")
    end)

    it("comes back at once after a huge statement is rolled back, and nobody is refused", function()
      local host = start("64MiB")
      open_transaction(host)
      write(host, 60 * MIB, { fail = "yes" })
      assert.equal(1, host:depth("DLQ.write"))
      assert(wal_bytes(host) < 8 * MIB, "the WAL has kept its size")
      program.lacks(host:log(), "nearly full")
    end)
  end)

  it("is bounded under peeks that overlap, and costs them no attempt #concurrent", function()
    local peek = listeners.script({ destinationLookup = "peek", maxSession = 2, maxDeliveries = 1 }, [[
      ctx.db:peek("WITH RECURSIVE c(i) AS (SELECT count(*) FROM t UNION ALL SELECT i + 1 FROM c WHERE i < ?)"
        .. " SELECT count(*) FROM c", tonumber(message.body))
      ctx:send("peek", message.body)
    ]])
    local host = Host.start({ listeners = { writer = WRITER, peek = peek } })
    host:send_all({ { "peek", "3000000" }, { "peek", "5000000" } })
    host:eventually(function() return host:listener("peek").acknowledged >= 2 end)
    assert_emptied_under_load(host)
    assert.equal(0, host:depth("DLQ.peek"))
  end)

  it("is bounded under another program's short transactions that overlap", function()
    local host = Host.start({ listeners = { writer = WRITER } })
    local readers = system.spawn({ "/usr/bin/python3", "-uc", [[
import sqlite3, sys, time
pair = [sqlite3.connect(sys.argv[1], isolation_level=None) for _ in range(2)]
while True:
    pair[0].execute("BEGIN").execute("SELECT count(*) FROM t").fetchall()
    pair[1].commit()
    pair.reverse()
    print("reading")
    time.sleep(0.04)
]], host.db })
    host:eventually(function() return readers:stdout() ~= "" end)
    assert_emptied_under_load(host)
    assert(readers:running(), readers:stderr())
  end)
end)
