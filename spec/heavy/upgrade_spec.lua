local program = require("spec.support.program")
local recorder = require("spec.support.recorder")
local scale = require("spec.torture.scale")
local shop = require("spec.store.upgrade.shop")
local system = require("spec.support.system")

local FORMAT_1 = "558c3bf"
local LINES = 100000
local MOST_MEMORY_KIB = 64 * 1024

-- Takes a message only if it is the next.
local COUNTER = [[return {
  activationConfig = { destinationLookup = "backlog", maxSession = 1 },
  migrations = { counter = "CREATE TABLE counter AS SELECT 0 AS n" },
  onMessage = function(message, ctx)
    ctx.db:exec("UPDATE counter SET n = n + 1 WHERE n % ? + 1 = ?", ]] .. LINES .. [[, message:json().n)
  end,
}]]

describe("a database that 0.1.0 wrote", function()
  local released

  setup(function()
    local built = system.run({ "spec/store/upgrade/build-release", FORMAT_1 }, { seconds = 600 })
    released = program.output(built):match("[^\n]+")
  end)

  local function filled_by_release(waiting)
    local host, lines = shop.host(), {}
    for number = 1, LINES do
      lines[number] = ('{"n":%d,"padding":"%s"}\n'):format(number, ("x"):rep(150))
    end
    host:write("lines.jsonl", table.concat(lines))
    host.executable = released
    shop.fill(host:restart())
    for _ = 1, waiting / LINES do
      program.output(host:command({ "send", "backlog", "--lines", "lines.jsonl" }))
    end
    host:kill()
    host.executable = nil
    return host
  end

  local function verify(host, waiting)
    shop.verify(host)
    assert.equal(waiting, host:depth("backlog"))
    host:write_listener("counter", COUNTER)
    host:reload()
    host:eventually(function() return host:depth("backlog") == 0 end, 300)
    recorder.await_status(host, "backlog", { damaged = 0, acknowledged = waiting })
    assert.equal(waiting, host:value("SELECT n FROM counter"))
  end

  it("is upgraded in bounded memory, with progress, and then refused by 0.1.0", function()
    local waiting = scale.pick(500000, 10000000)
    local host = filled_by_release(waiting)
    local size, started = host:value("PRAGMA page_count"), system.now()
    host:launch():await_log("is upgraded to format 2", 600)
    local seconds, peak_kib = system.now() - started, host:await_start().process:figure("VmHWM")
    local growth = host:value("PRAGMA page_count") / size - 1
    assert.matches("upgrading the database to format 2: %d+ segments to go", host:log())
    if scale.long then assert.matches("upgrading the database to format 2: %d+%%", host:log()) end
    assert.is_true(peak_kib < MOST_MEMORY_KIB, peak_kib)
    assert.is_true(growth < 0.2, growth)
    scale.report("%d messages upgraded in %.0f s and %.0f MiB; the file grew by %.0f%%",
      waiting, seconds, peak_kib / 1024, growth * 100)
    verify(host, waiting)
    host:stop()
    host.executable = released
    assert.equal(1, host:launch().process:wait())
    program.contains(host.process:stderr(), "needs a newer Moonbean")
  end)

  it("opens whole however often the upgrade is killed", function()
    math.randomseed(scale.seed)
    local waiting = scale.pick(500000, 3000000)
    local host, interrupted, longest = filled_by_release(waiting), 0, 0.01
    repeat
      host:launch()
      system.sleep(math.random() * longest)
      host:kill()
      local log = host.process:stderr()
      -- The kills come later until they land inside the upgrade, however slow the machine is.
      if log:find("segments to go") then interrupted = interrupted + 1 else longest = longest * 1.1 end
    until log:find("is upgraded to format 2") or log:find("moonbean is")
    assert.is_true(interrupted > 3, interrupted)
    scale.report("%d messages upgraded through %d kills", waiting, interrupted)
    verify(host:restart(), waiting)
  end)
end)
