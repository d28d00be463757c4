local Host = require("spec.support.host")
local common = require("spec.brokers.common")
local disk = require("spec.torture.disk")
local system = require("spec.support.system")
local uv = require("luv")

local await_count, seen = common.await_count, common.seen

describe("the files adapter #concurrent", function()
  local root, inbox

  before_each(function()
    root = system.temporary_directory()
    inbox = root .. "/orders"
    system.make_directory(inbox)
  end)

  local function start(activation, more, settings)
    activation, settings = activation or {}, settings or {}
    activation.destinationLookup = "orders"
    local connection = { adapter = "files", directory = root, settleTime = settings.settleTime or 0, pollInterval = 10,
      emptySettleTime = settings.emptySettleTime, include = settings.include }
    return Host.start({
      listeners = { orders = common.listener(activation, more) },
      config = { connections = { outside = connection }, limits = settings.limits },
      wrapper = settings.wrapper,
    })
  end

  local function drop(name, text)
    assert(os.rename(system.write(root .. "/staged", text), inbox .. "/" .. name))
  end

  local function list(directory)
    local names = {}
    for name, kind in uv.fs_scandir_next, assert(uv.fs_scandir(directory)) do
      if kind ~= "directory" then names[#names + 1] = name end
    end
    table.sort(names)
    return names
  end

  local function await_left(host, names)
    host:eventually(function() assert.same(names, list(inbox)) end)
  end

  it("delivers each file byte for byte, oldest first, and then moves it away", function()
    local contents = { "\239\187\191a,b\r\n1,2\r\n", "", "\0\255" }
    for index, name in ipairs({ "z.csv", "empty", "a b\n.bin" }) do
      drop(name, contents[index])
      uv.fs_utime(inbox .. "/" .. name, index, index)
    end
    local host = start({ maxSession = 1 },
      { before = 'body = message.properties.fileName .. ":" .. require("moonbean.crypto").hex(body)' })
    await_left(host, {})
    assert.same({ "z.csv:efbbbf612c620d0a312c320d0a", "empty:", "a b\n.bin:00ff" }, seen(host))
    assert.equal(contents[1], system.read(inbox .. "/done/z.csv"))
  end)

  it("waits for a file that is open for writing, and ignores temporary files and links", function()
    local host = start()
    local growing = assert(io.open(inbox .. "/growing", "w"))
    growing:write("half")
    growing:flush()
    for _, name in ipairs({ ".hidden", "a.TMP", "b.part", "whole" }) do
      drop(name, name)
    end
    uv.fs_symlink(host.db, inbox .. "/link")
    await_count(host, 1)
    growing:write(" and half")
    growing:close()
    await_left(host, { ".hidden", "a.TMP", "b.part", "link" })
    assert.same({ "whole", "half and half" }, seen(host))
  end)

  -- Drops files that must be passed over, and then those that must be taken.
  local function assert_takes_only(settings, others, taken)
    for _, names in ipairs({ others, taken }) do
      for _, name in ipairs(names) do
        drop(name, name)
      end
      table.sort(names)
    end
    local host = start({}, nil, settings)
    await_left(host, others)
    assert.same(taken, host:column("SELECT body FROM seen ORDER BY body"))
  end

  it("passes over the files that systems, editors and transfers make for themselves", function()
    assert_takes_only({}, {
      "Thumbs.db", "THUMBS.DB", "ehthumbs_vista.db", "Desktop.ini", ".DS_Store", "._a.csv", "Icon\r",
      "a.csv:Zone.Identifier", "~$a.xlsx", ".~lock.a.ods#", "#a.csv#", "a.csv~", "a.csv.swp", "a.csv.bak", "a.csv.save",
      "a.csv___jb_tmp___", "a.csv.1f2e3d4c.partial", "a.csv._COPYING_", "Unconfirmed 1.crdownload",
    }, { "thumbs.csv", "orders.db", "~a.csv", "#1.csv", "part", "a.part.csv", "Icon", "a.swf" })
  end)

  it("takes only what `include` names, in any letter case", function()
    assert_takes_only({ include = { "*.csv", "order-[0-9]?.json", "*.bak" } },
      { "a.txt", "order-x1.json", "a.csv.tmp", "~$a.csv", "._a.csv", ".a.bak" },
      { "a.csv", "B.CSV", "order-17.json", "db.bak" })
  end)

  it("refuses an `include` in another program's syntax", function()
    for include, cause in pairs({
      ["**/*.csv"] = "name alone", ["*.{csv,json}"] = "has braces", ["*.csv, *.json"] = "several patterns",
      ["*.csv;*.json"] = "several patterns", [".*\\.csv"] = "regular expression", [".*csv"] = "regular expression",
      ["!*.log"] = "cannot leave files out", [".csv"] = "is an extension", [" "] = "is empty", [{}] = "is empty",
    }) do
      local connection = { adapter = "files", directory = root, include = include }
      local host = Host.new({ config = { connections = { a = connection } } })
      local result = host:command({ "check", "--conf", "moonbean.lua" })
      assert.matches("connections.a.include: .*" .. cause, result.stdout .. result.stderr)
    end
  end)

  it("makes one message of a file that is made first and filled later", function()
    for name, text in pairs({ empty = "", reserved = ("\0"):rep(8), download = "", ["download.part"] = "dow" }) do
      drop(name, text)
      local made = os.time() - (name == "download" and 3600 or 10)
      uv.fs_utime(inbox .. "/" .. name, made, made)
    end
    drop("last", "last")
    local host = start()
    await_left(host, { "download", "download.part", "empty", "reserved" })
    system.write(inbox .. "/empty", "filled")
    system.write(inbox .. "/reserved", "reserved")
    assert(os.rename(system.write(inbox .. "/download.part", "downloaded"), inbox .. "/download"))
    await_left(host, {})
    assert.same({ "downloaded", "filled", "last", "reserved" }, host:column("SELECT body FROM seen ORDER BY body"))
  end)

  it("takes a file that stays empty for emptySettleTime", function()
    local host = start({}, nil, { emptySettleTime = "100ms" })
    drop("go", "")
    await_count(host, 1)
  end)

  it("waits for a file to settle", function()
    drop("fresh", "fresh")
    drop("old", "old")
    uv.fs_utime(inbox .. "/old", 1, 1)
    local host = start({}, nil, { settleTime = "1h" })
    await_left(host, { "fresh" })
    assert.same({ "old" }, seen(host))
  end)

  it("takes a reused name for a new message, and keeps both files", function()
    local host = start()
    for round = 1, 2 do
      drop("daily.csv", "same")
      await_left(host, {})
      assert.equal(round, #list(inbox .. "/done"))
    end
    assert.same({ "same", "same" }, seen(host))
  end)

  it("leaves a file in place until its commit, and a file that replaced it", function()
    drop("order", "first")
    local host = start({}, { before = 'if not io.open("go") then ctx:snooze(10) end' })
    host:eventually(function() return host:listener("orders").snoozed > 0 end)
    assert.same({ "order" }, list(inbox))
    drop("order", "second")
    host:write("go", "")
    await_left(host, {})
    await_count(host, 2) -- the first may still be snoozing
    assert.same({ "first", "second" }, host:column("SELECT body FROM seen ORDER BY body"))
  end)

  it("takes a file once though its mode changes meanwhile, and again if its bytes do", function()
    local host = start({}, { before = 'if not io.open("go") then ctx:snooze(10) end' })
    for _, name in ipairs({ "chmod", "rewritten" }) do
      uv.fs_utime(system.write(root .. "/staged", name), 1, 1)
      assert(os.rename(root .. "/staged", inbox .. "/" .. name))
    end
    host:eventually(function() return common.link(host, "inbound").inFlight == 2 end)
    assert(uv.fs_chmod(inbox .. "/chmod", tonumber("600", 8)))
    uv.fs_utime(system.write(inbox .. "/rewritten", "REWRITTEN"), 1, 1)
    host:write("go", "")
    await_left(host, {})
    assert.same({ "REWRITTEN", "chmod", "rewritten" }, host:column("SELECT body FROM seen ORDER BY body"))
  end)

  it("handles a file that takes another's name just as that one is moved", function()
    local host = start({}, nil, { wrapper = disk.preload(disk.tools .. "/../brokers/libswap_on_move.so") })
    host:write("swap", "second")
    drop("order", "first")
    await_count(host, 2, 10)
    await_left(host, {})
    assert.same({ "first", "second" }, seen(host))
  end)

  it("dead-letters a poison file and one that is too large", function()
    drop("bad", "bad")
    drop("huge", ("x"):rep(2000))
    local host = start({ maxDeliveries = 2 }, { after = 'error("poisoned")' }, { limits = { body = 1000 } })
    await_left(host, {})
    assert.equal(2, host:depth("DLQ.orders"))
    assert.same({ "bad", "huge" }, list(inbox .. "/done"))
    assert.same({}, seen(host))

    -- The large one's letter has no body, and must not reach the handler as an empty file.
    host:write_listener("orders", common.listener({ destinationLookup = "orders" }))
    host:reload()
    host:command({ "dlq", "retry", "--all" })
    host:eventually(function() return host:depth("/inbound/orders") == 0 end)
    assert.same({ "bad" }, seen(host))
    assert.equal(1, host:depth("DLQ.orders"))
  end)

  it("leaves alone the files that its selector does not want", function()
    drop("a.csv", "csv")
    drop("b.xml", "xml")
    local host = start({ messageSelector = "fileName LIKE '%.csv' AND fileSize > 0" })
    await_left(host, { "b.xml" })
    assert.same({ "csv" }, seen(host))
  end)

  it("takes effect exactly once through kill -9", function()
    for number = 1, 600 do
      drop(tostring(number), tostring(number))
    end
    local host = start({}, { before = "ctx:sleep(1)" })
    for round = 1, 3 do
      host:eventually(function() return #list(inbox) < 600 - 100 * round end)
      host:kill()
      host:restart()
    end
    await_left(host, {})
    common.await_survivors(host, 600)
    assert.same({ 600, 600 },
      host:column("SELECT count(*) n FROM seen UNION ALL SELECT count(DISTINCT body) FROM seen"))
  end)

  it("shares a directory between hosts, and hands files back while paused", function()
    local stuck = start({}, { before = 'ctx:snooze("1h")' })
    drop("held", "held")
    stuck:eventually(function() return stuck:listener("orders").snoozed == 1 end)
    local other = start()
    stuck:json({ "pause", "orders" })
    await_count(other, 1)

    local third = start()
    for number = 1, 300 do
      drop(tostring(number), tostring(number))
    end
    await_left(other, {})
    assert.equal(301, #seen(other) + #seen(third))
  end)

  it("counts a relative directory from the configuration file", function()
    drop("near", "near")
    system.write(root .. "/host.lua",
      'return { connections = { outside = { adapter = "files", directory = ".", settleTime = 0 } } }')
    await_count(Host.start({
      listeners = { orders = common.listener({ destinationLookup = "orders" }) },
      args = { "--conf", root .. "/host.lua" },
    }), 1)
  end)

  it("shows a file that cannot be read in the status, and delivers it once it can be", function()
    local host = start({}, nil, { wrapper = disk.preload(disk.tools .. "/libfaulty_read.so") })
    local unreadable = host:write("unreadable", "")
    drop("order", "whole")
    host:eventually(function()
      assert.matches("order: Input/output error", common.link(host, "inbound").lastError, 1, true)
    end)
    assert.same({ "order" }, list(inbox))
    os.remove(unreadable)
    await_left(host, {})
    assert.same({ "whole" }, seen(host))
  end)

  it("shows a missing directory in the status, and recovers", function()
    system.remove(root)
    local host = start()
    common.await_state(host, "inbound", "disconnected", inbox)
    system.make_directory(inbox)
    drop("late", "late")
    await_count(host, 1)
  end)
end)
