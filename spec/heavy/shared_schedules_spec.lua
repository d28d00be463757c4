local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local disk = require("spec.torture.disk")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")

local EVERY_SECOND = "* * * * * *"

describe("a schedule with a PostgreSQL connection", function()
  local server, db

  setup(function()
    server = Postgres.start()
  end)

  before_each(function()
    db = server:database()
  end)

  local function start(schedule, options)
    options = options or {}
    schedule.connection, schedule.destination = "shop", schedule.destination or "ticks"
    options.config = { connections = { shop = db.connection }, schedules = { tick = schedule, own = options.own } }
    return Host.start(options)
  end

  -- Each firing that waits in PostgreSQL: when it was due, and how long after that the server took it.
  local function firings(host, least)
    return host:eventually(function()
      local rows = db:query([[SELECT (headers ->> 'scheduledTime')::bigint AS due,
        sent_at - (headers ->> 'scheduledTime')::bigint AS late FROM moonbean.messages ORDER BY place]])
      return #rows >= least and rows
    end)
  end

  local function assert_each_once(rows)
    for index, row in ipairs(rows) do
      assert.is_true(row.late >= 0 and row.due > (rows[index - 1] or { due = 0 }).due, index)
    end
  end

  local function await_next(host, wanted)
    return host:eventually(function()
      local time = host:status().schedules[1].nextTime
      return time and (not wanted or time == wanted) and time
    end)
  end

  it("fires each time once among hosts that freeze, die and start with empty disks #concurrent", function()
    local hosts = { start({ cron = EVERY_SECOND }), start({ cron = EVERY_SECOND }), start({ cron = EVERY_SECOND }) }
    local count = #firings(hosts[1], 1)
    hosts[1]:signal("STOP")
    hosts[2]:kill()
    count = #firings(hosts[3], count + 1)
    hosts[4] = start({ cron = EVERY_SECOND })
    hosts[3]:kill()
    count = #firings(hosts[4], count + 1)
    hosts[1]:signal("CONT")
    hosts[2]:restart():reload()
    assert_each_once(firings(hosts[1], count + 2))
  end)

  -- libfaketime and the sanitizers both take over the clock's functions.
  it("goes by the server's clock, whatever a host's says #resources", function()
    local count = 0
    for _, offset in ipairs({ "+3d", "-3d" }) do
      local host = start({ cron = EVERY_SECOND }, { wrapper = disk.fake_clock("FAKETIME=" .. offset) })
      count = #firings(host, count + 2)
      host:stop()
    end
    local rows = firings(start({ cron = EVERY_SECOND }), count + 1)
    assert_each_once(rows)
    assert.near(os.time() * 1000, rows[1].due, 600e3)
  end)

  it("catches up once for a time that every host missed, and reaches a listener whole #concurrent", function()
    local function yearly()
      return { cron = "@yearly", timezone = "Asia/Tokyo", body = { job = "é" },
        headers = { region = "EU", priority = 7 } }
    end
    local first = start(yearly())
    local new_year = await_next(first)
    first:kill()
    db:query("UPDATE moonbean.schedules SET since = (SELECT jsonb_object_agg(key, 1000000000) FROM jsonb_each(since))")
    local options = { listeners = { ticks = listeners.script(
      { connectionFactoryLookup = "shop", dataSourceLookup = "shop", destinationLookup = "ticks" }, [[
        local properties = message.properties
        local due = require("moonbean.time").format(properties.scheduledTime)
        ctx.db:exec("INSERT INTO ticks VALUES (?)", table.concat({ properties.schedule, properties.region,
          message.priority, due, message:json().job, message.contentType }, " "))]],
      'migrations = { ticks = "CREATE TABLE ticks (seen text)" }') } }
    for _, host in ipairs({ start(yearly(), options), start(yearly(), options), first:restart() }) do
      await_next(host, new_year)
    end
    first:eventually(function() return db:value("SELECT count(*) FROM moonbean.messages") == 0 end)
    assert.same({ "tick EU 7 2001-12-31T15:00:00.000Z é application/json" }, db:column("SELECT seen FROM ticks"))
  end)

  it("fires a time once while hosts have different versions of it, and apart from a namesake", function()
    local host = start({ cron = "*/2 * * * * *" })
    start({ cron = EVERY_SECOND, timezone = "Europe/Paris" })
    assert_each_once(firings(host, 4))
    await_next(start({ cron = "@yearly", destination = "others" }))
    assert.same({ "/queue/others", "/queue/ticks" }, db:column("SELECT destination FROM moonbean.schedules ORDER BY 1"))
  end)

  it("counts afresh if the server's clock was far ahead", function()
    local host = start({ cron = EVERY_SECOND })
    firings(host, 1)
    db:query([[WITH gone AS (DELETE FROM moonbean.messages) UPDATE moonbean.schedules SET fired_at = fired_at + 1e7]])
    firings(host, 2)
  end)

  it("holds up nothing else while the server is down, says so, and goes on #concurrent", function()
    local host = start({ cron = EVERY_SECOND }, { own = { cron = EVERY_SECOND, destination = "own" } })
    firings(host, 1)
    server:stop()
    finally(function() if not server.process:running() then server:start() end end)
    host:eventually(function() return host:command({ "status" }).stdout:find("the schedule tick is held up: ") end)
    assert.matches('moonbean_schedule_held{schedule="tick"} 1', select(2, host:request("GET", "/metrics")), 1, true)
    local own = host:depth("own")
    host:restart():reload()
    host:eventually(function() return host:depth("own") > own + 1 end)
    server:start()
    assert_each_once(firings(host, #firings(host, 1) + 2))
    host:await_log("a schedule goes on")
  end)
end)

describe("moonbean check, of a schedule's connection,", function()
  local function check(connection)
    local host = Host.new({
      listeners = { cleanup = listeners.script({ destinationLookup = "ticks" }, "") },
      config = {
        connections = {
          shop = { adapter = "postgres", url = "postgresql://127.0.0.1:" .. system.free_port() },
          events = { adapter = "stomp", url = "tcp://127.0.0.1:" .. system.free_port() },
        },
        schedules = { tick = { cron = "@daily", destination = "ticks", connection = connection } },
      },
    })
    local result = host:command({ "check", "--conf", "moonbean.lua" })
    return result.stdout .. result.stderr
  end

  it("refuses one that cannot share it", function()
    assert.matches("schedules.tick.connection: events is a stomp connection, and only a postgres one", check("events"))
    assert.matches("has no connection shpo; did you mean shop?", check("shpo"), 1, true)
  end)

  it("points out a listener that waits on the host's own queue", function()
    assert.matches('cleanup reads this host\'s own; give it connectionFactoryLookup = "shop"', check("shop"), 1, true)
  end)
end)
