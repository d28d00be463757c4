-- Continuous backup as docs/backup.md shows it, and with settings that make Litestream's races likely.
local Host = require("spec.support.host")
local Outside = require("spec.store.outside")
local common = require("spec.brokers.common")
local conda = require("spec.support.conda")
local listeners = require("spec.support.listeners")
local program = require("spec.support.program")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")
local uv = require("luv")

local MIB = 2 ^ 20

-- Each row has pages of its own, so a backup that misses a commit cannot pass for whole.
local ORDERS = listeners.script({ destinationLookup = "orders" }, [[
  ctx.db:exec("INSERT INTO orders VALUES (?, randomblob(?))", tonumber(message.body), message.properties.bytes or 3000)
  require("ffi").C.usleep(tonumber(message.properties.microseconds or 0))
]], [[migrations = { orders = "CREATE TABLE orders (number INTEGER, filler)" },
  onStart = function() require("ffi").cdef("int usleep(unsigned);") end]])

describe("a host under Litestream", function()
  local manual = system.read("docs/backup.md")
  local programs, host, litestream, sent, elsewhere

  setup(function() programs = conda("litestream", "0.5") end)

  -- The manual's text, on this spec's directories.
  local function from_manual(pattern)
    return (assert(manual:match(pattern)):gsub("/var/lib/moonbean", { ["/var/lib/moonbean"] = host.dir })
      :gsub("s3://%S+", { ["s3://shop-backups/moonbean"] = "file://" .. elsewhere .. "/replica" }))
  end

  local function command(pattern)
    return { "env", "PATH=" .. programs .. ":" .. os.getenv("PATH"),
      "LITESTREAM_CONFIG=" .. elsewhere .. "/litestream.yml", "sh", "-c", "exec " .. from_manual(pattern) }
  end

  local function replicate()
    litestream = system.spawn(command("\n(litestream replicate[^\n#]*)"))
    host:eventually(function() return litestream:stdout():find("ltx file uploaded") end)
  end

  local function start(settings)
    host, elsewhere, sent = Host.start({ listeners = { orders = ORDERS } }), system.temporary_directory(), 0
    system.write(elsewhere .. "/litestream.yml",
      from_manual("```yaml\n(.-)```") .. (settings or ""):gsub("([^,]+),? ?", "    %1\n"))
    replicate()
  end

  local function send(count, headers)
    local messages = {}
    for index = 1, count do
      messages[index] = { "orders", tostring(sent + index), headers }
    end
    host:send_all(messages)
    sent = sent + count
  end

  -- How many orders the backup has handled. They must be the first ones, once each.
  local function restored()
    local copy = elsewhere .. "/copy.db"
    os.remove(copy)
    local result = system.run({ programs .. "litestream", "restore", "-o", copy,
      "file://" .. elsewhere .. "/replica" })
    assert(result.status == 0, result.stdout .. result.stderr)
    local answer = common.run({ "sqlite3", copy, "PRAGMA integrity_check(1);"
      .. "SELECT count(*), count(DISTINCT number) FROM orders" })
    return tonumber(answer:match("^ok\n(%d+)|%1\n$") or error(answer))
  end

  local function await_backup()
    host:eventually(function() return restored() == sent end, 60)
  end

  local function wal_salt()
    local file = assert(io.open(host.db .. "-wal"))
    local salt = (file:read(24) or ""):sub(17)
    file:close()
    return salt
  end

  local function load_until(restarts, step)
    local salt, seen = wal_salt(), 0
    host:eventually(function()
      step()
      local now = wal_salt()
      if now ~= salt and now ~= "" then salt, seen = now, seen + 1 end
      return seen >= restarts
    end, 600)
  end

  it("comes back on another disk with its tables and its waiting messages", function()
    start()
    send(500)
    host:send("later", "still waiting")
    await_backup()
    host:json({ "pause", "orders" })
    send(200)
    local backed_up = sent
    host:eventually(function()
      restored()
      return common.run({ "sqlite3", elsewhere .. "/copy.db", "SELECT sum(depth) FROM moonbean_queues" }) == "201\n"
    end)
    host:kill()
    litestream:kill()
    common.run({ "sh", "-c", 'rm -r "$0"/moonbean.db* "$0"/.moonbean.db-litestream', host.dir })

    common.run(command("\n(litestream restore[^\n#]*)"))
    host:restart()
    replicate()
    host:json({ "resume", "orders" })
    host:eventually(function() return host:value("SELECT count(*) FROM orders") == backed_up end)
    assert.equal(1, host:depth("later"))
    send(100)
    await_backup()
  end)

  it("keeps its WAL bounded under load, and spares Litestream a truncation", function()
    start("monitor-interval: 250ms")
    local largest = 0
    load_until(scale.pick(2, 10), function()
      send(100, { bytes = 20000 })
      largest = math.max(largest, uv.fs_stat(host.db .. "-wal").size)
    end)
    await_backup()
    assert(largest < 160 * MIB, largest)
    program.lacks(litestream:stdout(), "truncate")
  end)

  it("lets the WAL start again when it is quiet, after which Litestream rests", function()
    start("monitor-interval: 100ms")
    send(2000)
    load_until(1, function() end)
    await_backup()
    program.lacks(host:log(), "WARN")
  end)

  for what, case in pairs({
    ["truncates the WAL while a handler writes"] = { "truncate-page-n: 100, monitor-interval: 50ms", 20000, 0.01, 50 },
    ["checkpoints between small commits"] = { "min-checkpoint-page-count: 5, monitor-interval: 20ms", 0, 0.004, 200 },
  }) do
    it("has a whole backup at every moment, when Litestream " .. what, function()
      local settings, microseconds, pause, count = unpack(case)
      start(settings)
      math.randomseed(scale.seed)
      for _ = 1, scale.pick(6, 100) do
        for _ = 1, count do
          send(1, { microseconds = microseconds })
          system.sleep(2 * pause * math.random())
        end
        restored()
      end
      await_backup()
    end)
  end

  it("has a whole backup after Litestream was away while the WAL would have started again", function()
    start("monitor-interval: 100ms")
    for _ = 1, 25 do
      send(20)
    end
    await_backup()
    litestream:kill()
    load_until(1, function() send(5) end)
    replicate()
    await_backup()
  end)

  it("looks after its own WAL once Litestream is gone, though another program has the database open", function()
    start()
    litestream:kill()
    Outside.start(host):run("a", "SELECT count(*) FROM orders")
    load_until(2, function()
      send(100, { bytes = 20000 })
      assert.is_true(uv.fs_stat(host.db .. "-wal").size < 400 * MIB)
    end)
  end)
end)
