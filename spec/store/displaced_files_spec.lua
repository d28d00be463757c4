local Host = require("spec.support.host")
local Outside = require("spec.store.outside")
local program = require("spec.support.program")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")
local uv = require("luv")

local CONFIRMED = 30

describe("the database's files under a running host #concurrent", function()
  local host, data

  local function send(count)
    local client = stomp.connect(host)
    for number = 1, count do
      client:send("in", tostring(number))
    end
    client:close()
  end

  -- Half of the messages are in the database file, and half only in the WAL.
  before_each(function()
    host = Host.new()
    data = host.dir .. "/data"
    system.make_directory(data)
    host.db = data .. "/moonbean.db"
    host:restart()
    send(CONFIRMED / 2)
    host:query("PRAGMA wal_checkpoint")
    send(CONFIRMED / 2)
  end)

  local function run(...)
    program.output(system.run({ ... }))
  end

  -- Returns the reason, once it says `outcome`.
  local function assert_halted(cause, outcome)
    assert.error_matches(function() host:send("in", "too late") end, "while the host ran")
    host:eventually(function() assert.equal(503, (host:request("GET", "/readyz"))) end)
    host:await_log(outcome)
    local reason = host:eventually(function()
      local refusing = select(2, host:request("GET", "/readyz"))
      program.contains(refusing, "while the host ran")
      local status = host:status()
      program.contains(status.refusing, outcome)
      assert.is_false(status.ready)
      return status.refusing
    end)
    program.contains(reason, cause)
    return reason
  end

  local function assert_rescued(cause)
    return assert_halted(cause, "All that was confirmed is saved in"):match("saved in (%S+):")
  end

  local function assert_holds(path, count)
    host.db = path
    host:restart()
    assert.equal(count, host:depth("in"))
    assert.equal("ok", host:value("PRAGMA integrity_check"))
  end

  -- Another host's database, with 3 messages.
  local function other_database()
    local other = Host.start()
    other:send_all({ { "in", "a" }, { "in", "b" }, { "in", "c" } })
    other:query("CREATE TABLE filler AS SELECT zeroblob(100000)")
    other:stop()
    return other.db
  end

  it("deleted, are saved in a copy, and no host starts afresh beside that", function()
    for _, suffix in ipairs({ "", "-wal", "-shm", "-lock" }) do
      assert(os.remove(host.db .. suffix))
    end
    local copy = assert_rescued("moonbean.db was deleted or renamed")
    host:stop()
    assert.not_equal(0, host:launch().process:wait())
    program.contains(host.process:stderr(), copy)
    assert(os.rename(copy, host.db))
    assert_holds(host.db, CONFIRMED)
  end)

  it("take no more of a handler's work, which runs again on the copy", function()
    host:write_listener("recorder", program.recorder("work", {
      activation = "maxDeliveries = 1",
      before = 'while not os.rename("go", "go") do ctx:sleep(2) end; io.open("ran", "w"):close()',
    }))
    host:reload()
    host:send("work", "once")
    host:eventually(function() return host:destination("work").inFlight == 1 end)
    assert(os.remove(host.db))
    host:write("go", "")
    host:eventually(function() return uv.fs_stat(host.dir .. "/ran") ~= nil end)
    local copy = assert_rescued("was deleted")
    assert.equal(1, host:depth("work"))
    assert_holds(copy, CONFIRMED)
    host:eventually(function() assert.same({ "once" }, host:column("SELECT body FROM seen")) end)
  end)

  it("are saved by an idle host, which may then be killed", function()
    assert(os.remove(host.db))
    host:await_log("is saved in")
    host:kill()
    assert_holds(host:log():match("saved in (%S+):"), CONFIRMED)
  end)

  it("are saved by a host that is stopped at once", function()
    assert(os.remove(host.db))
    host:stop()
    assert_holds(assert(host:log():match("saved in (%S+):")), CONFIRMED)
  end)

  it("are saved again if the copy goes with the whole directory", function()
    assert(os.remove(host.db))
    local first = assert_rescued("was deleted")
    host:eventually(function() return system.remove(data) end)
    local second = host:eventually(function()
      local path = host:status().refusing:match("saved in (%S+):")
      return path:match("^(.*)/") == host.dir and path
    end)
    assert.not_equal(first, second)
    assert_holds(second, CONFIRMED)
  end)

  for name, move in pairs({
    database = function() return host.db, data .. "/moved.db", data .. "/moved.db" end,
    directory = function() return data, data .. ".old", data .. ".old/moonbean.db" end,
  }) do
    it("are whole under a new name for the " .. name, function()
      local from, to, database = move()
      assert(os.rename(from, to))
      local copy = assert_rescued("moonbean.db was deleted or renamed")
      assert_holds(database, CONFIRMED)
      assert_holds(copy, CONFIRMED)
    end)
  end

  for _, ending in ipairs({ "stop", "kill" }) do
    it("replaced, leave the replacement untouched through a " .. ending, function()
      local other = other_database()
      local content = system.read(other)
      assert(os.rename(other, host.db))
      local copy = assert_rescued("moonbean.db was replaced")
      host[ending](host)
      assert(content == system.read(host.db), "the replacement has changed")
      assert_holds(host.db, 3)
      host:await_log(copy .. " holds data")
      assert_holds(copy, CONFIRMED)
    end)
  end

  it("overwritten in place, leave the new content untouched", function()
    local other = other_database()
    host:signal("STOP")
    run("cp", other, host.db)
    host:signal("CONT")
    assert_halted("moonbean.db was truncated or overwritten", "What was left is saved in")
    host:stop()
    assert(system.read(other) == system.read(host.db), "the replacement has changed")
    assert_holds(host.db, 3)
  end)

  for _, suffix in ipairs({ "", "-wal" }) do
    it(("confirm nothing after moonbean.db%s is truncated"):format(suffix), function()
      run("truncate", "--size=0", host.db .. suffix)
      assert.error_matches(function() host:send("in", "too late") end, "was truncated or overwritten")
      host:await_log("What was left is saved in")
      host:eventually(function() assert.equal(503, (host:request("GET", "/readyz"))) end)
      host:stop()
    end)
  end

  for _, suffixes in ipairs({ { "-wal" }, { "-shm" }, { "-wal", "-shm" } }) do
    it("lose nothing with " .. table.concat(suffixes, " and ") .. " deleted", function()
      for _, suffix in ipairs(suffixes) do
        assert(os.remove(host.db .. suffix))
      end
      assert_halted("was deleted or renamed", "Nothing is lost")
      host:kill()
      assert_holds(host.db, CONFIRMED)
    end)
  end

  it("are saved in a copy when another program has made a WAL of its own", function()
    host:signal("STOP")
    assert(os.remove(host.db .. "-wal"))
    assert(os.remove(host.db .. "-shm"))
    Outside.start(host):run("a", "CREATE TABLE theirs (x)")
    host:signal("CONT")
    assert_holds(assert_rescued("moonbean.db-wal was replaced"), CONFIRMED)
  end)

  it("lose nothing with -shm truncated: the host starts again", function()
    run("truncate", "--size=0", host.db .. "-shm")
    host:await_log("restarting, because the database's -shm file was truncated")
    host:eventually(function() return host:depth("in") == CONFIRMED end)
  end)

  it("keep a second host out with -lock deleted, and carry on", function()
    host:signal("STOP")
    assert(os.remove(host.db .. "-lock"))
    local second = Host.new()
    second.db = host.db
    assert.not_equal(0, second:launch().process:wait(10))
    program.contains(second:log(), "another host is using it")
    host:signal("CONT")
    host:await_log("is locked again")
    send(1)
  end)

  it("may be touched, linked, written, vacuumed and checkpointed by others", function()
    math.randomseed(1)
    local acts = {
      function() run("touch", host.db, host.db .. "-wal", host.db .. "-shm") end,
      function() assert(uv.fs_link(host.db, data .. "/link") and os.remove(data .. "/link")) end,
      function() host:query("CREATE TABLE IF NOT EXISTS t (x); INSERT INTO t VALUES (zeroblob(300000))") end,
      function() host:query("DROP TABLE IF EXISTS t; VACUUM") end,
      function() host:query("PRAGMA wal_checkpoint") end,
      function() host:query("PRAGMA wal_checkpoint(TRUNCATE)") end,
    }
    for _ = 1, 40 do
      acts[math.random(#acts)]()
      send(1)
    end
    assert_holds(host.db, CONFIRMED + 40)
  end)
end)
