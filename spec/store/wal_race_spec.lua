-- SQLite's WAL-reset race: a checkpoint reads the header of a WAL that is wholly copied, a commit
-- restarts the WAL, and the checkpoint goes on. host/store/wal_lock.h has the cure for each pair.
local Host = require("spec.support.host")
local Outside = require("spec.store.outside")
local disk = require("spec.torture.disk")
local program = require("spec.support.program")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")
local uv = require("luv")

local LATER_MESSAGES = 20

-- The message "held" takes the writer when told to, and keeps it until it is told again.
local RECORDER = program.recorder("in", {
  activation = 'writerTimeout = "30s"',
  before = [[
    if message.body == "held" then
      while not os.rename("begin", "begin") do ctx:sleep(2) end
      ctx.db:value("SELECT 1")
      io.open("begun", "w"):close()
      while not os.rename("commit", "commit") do end
    end]],
})

describe("the race between a checkpoint and a restart of the WAL #concurrent", function()
  local host

  local function start(wrapper)
    host = Host.start({ listeners = { recorder = RECORDER }, wrapper = wrapper })
    host:query("CREATE TABLE theirs (x); CREATE TABLE ballast (x)")
  end

  local function await_file(name)
    host:eventually(function() return uv.fs_stat(host.dir .. "/" .. name) ~= nil end)
  end

  local function release(point)
    assert(os.remove(("%s/%s.held"):format(host.dir, point)))
  end

  local function await_handled()
    host:eventually(function() return host:depth("in") == 0 end)
  end

  local function copy_a_long_wal()
    host:query("INSERT INTO ballast VALUES (zeroblob(2000000))")
    host:eventually(function()
      local result = host:query("PRAGMA wal_checkpoint")[1]
      return result.busy == 0 and result.checkpointed == result.log
    end)
  end

  -- Returns a program whose next checkpoint will stop once it has read the header.
  local function prepare_outside_checkpoint()
    local outside = Outside.start(host)
    outside:run("a", "SELECT * FROM theirs")
    copy_a_long_wal()
    host:write("header.hold", "")
    return outside
  end

  local function verify(earlier_messages)
    for number = 1, LATER_MESSAGES do
      host:send("in", tostring(number))
    end
    await_handled()
    host:stop()
    assert.equal(earlier_messages + LATER_MESSAGES, host:value("SELECT count(*) FROM seen"))
    assert.equal("ok", host:value("PRAGMA integrity_check"))
  end

  -- While the host has the write lock, the stronger modes carry on as PASSIVE does.
  for _, mode in ipairs({ "PASSIVE", "FULL", "RESTART", "TRUNCATE" }) do
    it(("loses nothing when another program's %s checkpoint meets the host's commit"):format(mode), function()
      start()
      host:send("in", "held")
      local outside = prepare_outside_checkpoint()
      host:write("begin", "")
      await_file("begun")
      outside:begin("a", ("PRAGMA wal_checkpoint(%s)"):format(mode))
      await_file("header.held")
      host:write("commit", "")
      await_handled()
      release("header")
      outside:wait()
      verify(1)
    end)
  end

  describe("with the host's own checkpoint held up", function()
    before_each(function()
      start(disk.preload(Outside.slow_checkpoint))
      host:send("in", "first")
      await_handled()
      host:write("start.hold", "")
      host:send("large", ("x"):rep(3000000))
      await_file("start.held")
      copy_a_long_wal()
      host:write("header.hold", "")
      release("start")
      await_file("header.held")
    end)

    local function let_it_finish()
      release("header")
      host:eventually(function() return host:query("PRAGMA wal_checkpoint")[1].busy == 0 end)
    end

    it("loses nothing to the host's commit", function()
      host:send("in", "second")
      await_handled()
      let_it_finish()
      verify(2)
    end)

    it("loses nothing to another program's commit, nor any of that program's rows", function()
      host:query("INSERT INTO theirs VALUES (1)")
      let_it_finish()
      host:query("INSERT INTO theirs VALUES (2)")
      assert.equal(2, host:value("SELECT count(*) FROM theirs"))
      verify(1)
    end)
  end)

  describe("between two other programs", function()
    local function race()
      local outside = prepare_outside_checkpoint():begin("a", "PRAGMA wal_checkpoint")
      await_file("header.held")
      host:query("INSERT INTO theirs VALUES (1)")
      return outside
    end

    it("loses none of the host's later commits", function()
      start()
      local outside = race()
      release("header")
      outside:wait()
      verify(0)
    end)

    it("loses none of their own commits", function()
      start()
      local outside = race()
      release("header")
      outside:wait()
      host:query("INSERT INTO theirs VALUES (2); PRAGMA wal_checkpoint(TRUNCATE)")
      assert.equal(2, host:value("SELECT count(*) FROM theirs"))
      verify(0)
    end)

    it("loses none that the host is asked for meanwhile", function()
      start()
      local outside = race()
      local client = stomp.connect(host)
      client:write("SEND", { destination = "in", receipt = "sent" }, "meanwhile")
      system.sleep(0.1)
      release("header")
      client:expect("RECEIPT")
      outside:wait()
      verify(1)
    end)

    it("loses nothing when it happened before the host started", function()
      start()
      local bystander = Outside.start(host)
      bystander:run("a", "SELECT * FROM theirs")
      host:stop()
      local outside = race()
      release("header")
      outside:wait()
      host:restart()
      verify(0)
    end)
  end)

  it("restarts the WAL for other programs, whose commits cannot", function()
    start()
    host:query("INSERT INTO ballast VALUES (zeroblob(5000000))")
    host:eventually(function() return uv.fs_stat(host.db .. "-wal").size == 0 end)
    assert.equal(5000000, host:value("SELECT length(x) FROM ballast"))
  end)

  it("leaves other programs free to empty the WAL", function()
    start()
    host:send("in", "first")
    await_handled()
    assert.same({ { busy = 0, log = 0, checkpointed = 0 } }, host:query("PRAGMA wal_checkpoint(TRUNCATE)"))
    verify(1)
  end)
end)
