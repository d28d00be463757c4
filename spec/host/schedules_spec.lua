local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")

local cron = dofile("lua/moonbean/host/cron.lua")

describe("cron expressions", function()
  local MONDAY = 1704067200 -- 1 January 2024

  local function following(text, count)
    local schedule, time, times = assert(cron.parse(text)), MONDAY, {}
    for index = 1, count do
      time = cron.next(schedule, time)
      times[index] = os.date("!%F %T", time)
    end
    return table.concat(times, ", ")
  end

  for text, expected in pairs({
    ["0 3 * * *"] = "2024-01-01 03:00:00, 2024-01-02 03:00:00",
    ["*/45 * * * *"] = "2024-01-01 00:45:00, 2024-01-01 01:00:00",
    ["  30 9 * Feb,MAR sat-sun\r\n"] = "2024-02-03 09:30:00, 2024-02-04 09:30:00",
    ["0 0 29 2 *"] = "2024-02-29 00:00:00, 2028-02-29 00:00:00",
    ["0 0 13 * 5"] = "2024-01-05 00:00:00, 2024-01-12 00:00:00, 2024-01-13 00:00:00",
    ["0 0 * * 7"] = "2024-01-07 00:00:00",
    ["10/20 0 0 ? * *"] = "2024-01-01 00:00:10, 2024-01-01 00:00:30",
    ["0 0 9 ? * MON"] = "2024-01-01 09:00:00, 2024-01-08 09:00:00",
    ["0 0 9 * * 2"] = "2024-01-02 09:00:00",
    ["0 0 9 ? * 0,2"] = "2024-01-02 09:00:00, 2024-01-07 09:00:00",
    ["0 0 9 ? * 1-7"] = "2024-01-01 09:00:00, 2024-01-02 09:00:00",
    ["0 0 0 ? * FRI-MON"] = "2024-01-05 00:00:00, 2024-01-06 00:00:00, 2024-01-07 00:00:00, 2024-01-08 00:00:00",
    ["0 0 23-1 2 * ?"] = "2024-01-02 00:00:00, 2024-01-02 01:00:00, 2024-01-02 23:00:00",
    ["0 0 1 december-February/2 *"] = "2024-02-01 00:00:00, 2024-12-01 00:00:00",
    ["0 0 * * Tues,thursday"] = "2024-01-02 00:00:00, 2024-01-04 00:00:00",
    ["0 /20 0 1/1 * ? *"] = "2024-01-01 00:20:00",
    ["0 15 10 L * ?"] = "2024-01-31 10:15:00, 2024-02-29 10:15:00, 2024-03-31 10:15:00, 2024-04-30 10:15:00",
    ["0 0 15,L-2 * *"] = "2024-01-15 00:00:00, 2024-01-29 00:00:00, 2024-02-15 00:00:00, 2024-02-27 00:00:00",
    ["0 0 0 LW 3,8,9 ?"] = "2024-03-29 00:00:00, 2024-08-30 00:00:00, 2024-09-30 00:00:00",
    ["0 0 0 15W 5,6,9 ?"] = "2024-05-15 00:00:00, 2024-06-14 00:00:00, 2024-09-16 00:00:00",
    ["0 0 0 1W 6,9 ?"] = "2024-06-03 00:00:00, 2024-09-02 00:00:00",
    ["0 0 0 31W 3-5 ?"] = "2024-03-29 00:00:00, 2024-05-31 00:00:00",
    ["0 0 0 ? * FRIL"] = "2024-01-26 00:00:00, 2024-02-23 00:00:00, 2024-03-29 00:00:00",
    ["0 0 0 ? * FRI#3"] = "2024-01-19 00:00:00, 2024-02-16 00:00:00",
    ["0 0 * * 1#5,7L"] = "2024-01-28 00:00:00, 2024-01-29 00:00:00, 2024-02-25 00:00:00",
    ["0 0 0 29 2 ? 2096-2199"] = "2096-02-29 00:00:00, 2104-02-29 00:00:00",
    ["0 0 0 1 1 ? 2025/10"] = "2025-01-01 00:00:00, 2035-01-01 00:00:00",
    ["cron(0 12 ? * 2 *)"] = "2024-01-01 12:00:00, 2024-01-08 12:00:00",
    ["cron(15 10 ? * 6L 2025)"] = "2025-01-31 10:15:00",
    ["@monthly"] = "2024-02-01 00:00:00",
  }) do
    it(("reads %q"):format(text:match("[^\r]*")), function()
      assert.equal(expected, following(text, select(2, expected:gsub(" %d%d:", ""))))
    end)
  end

  it("names what is wrong", function()
    for text, expected in pairs({
      ["* * * *"] = "expected five fields",
      ["60 * * * *"] = "'60' is not a valid minute",
      ["*/0 * * * *"] = "'*/0' is not a valid minute",
      ["*/90 * * * *"] = "'*/90' is not a valid minute",
      ["0 5-3 * * *"] = "'5-3' is not a valid hour",
      ["0 0 1,,2 * *"] = "'' is not a valid day of month",
      ["0 0 * * funday"] = "'funday' is not a valid day of week",
      ["0 0 30 2 *"] = "no date matches it",
      ["0 0 0 29 2 ? 2100"] = "no date matches it",
      ["0 0 9 ? * 2"] = "'2' is MON in Quartz, but TUE in Unix cron and Spring",
      ["0 9 ? * 2-6"] = "is MON,TUE,WED,THU,FRI in Quartz, but TUE,WED,THU,FRI,SAT in",
      ["0 0 9 * * 1 2030"] = "is SUN in Quartz, but MON in",
      ["0 0 9 ? * 6L"] = "is FRIL in Quartz, but SATL in",
      ["0 0 9 ? * 6#3"] = "is FRI#3 in Quartz, but SAT#3 in",
      ["0 0 9 ? * L"] = "write SAT, or FRIL",
      ["0 0 9 ? * MON#6"] = "'mon#6' is not a valid day of week",
      ["0 0 9 32W * ?"] = "'32w' is not a valid day of month",
      ["0 0 9 L-31 * ?"] = "'l-31' is not a valid day of month",
      ["0 0 9 5C * ?"] = "'5c' is not a valid day of month",
      ["0 0 9 * * ? 30"] = "'30' is not a valid year",
      ["0 0 9 1-7 * MON"] = "write MON#1",
      ["0 12 * * ? *"] = "If this is from AWS, write cron(0 12 * * ? *)",
      ["0 12 ? * MON *"] = "If this is from AWS",
      ["cron(0 12 * * ?)"] = "expected six fields in cron(...)",
      ["rate(5 minutes)"] = "has no interval",
      ["@every 5m"] = "has no interval",
      ["@reboot"] = "onStart",
      ["@fortnightly"] = "expected @hourly",
      ["H/15 * * * *"] = "H and ~",
      ["0~30 3 * * *"] = "H and ~",
      ["CRON_TZ=Europe/Paris 0 9 * * *"] = "the schedule's timezone",
      ["0 9 * * * Europe/Paris"] = "the schedule's timezone",
    }) do
      assert.matches(expected, select(2, cron.parse(text)), 1, true)
    end
  end)

  it("agrees with a search minute by minute, on seeded random expressions", function()
    math.randomseed(tonumber(os.getenv("SEED")) or 7)
    local function field(low, high, latest_first)
      local first, step, set = math.random(low, latest_first or high), math.random(1, 4), {}
      local last = math.random(first, high)
      local shapes = {
        { "*", low, high, 1 },
        { "*/" .. step, low, high, step },
        { tostring(first), first, first, 1 },
        { ("%d-%d/%d"):format(first, last, step), first, last, step },
        { first .. "," .. last, first, last, math.max(1, last - first) },
      }
      local shape = shapes[math.random(#shapes)]
      for value = shape[2], shape[3], shape[4] do
        set[value] = true
      end
      return { text = shape[1], set = set, starred = shape[1]:find("*", 1, true) }
    end
    for _ = 1, 200 do
      local minute, hour, day, month, weekday = field(0, 59), field(0, 23), field(1, 31, 28), field(1, 12), field(0, 6)
      local text = table.concat({ minute.text, hour.text, day.text, month.text, weekday.text }, " ")
      local after = math.random(0, 4e9)
      local time = after - after % 86400
      local expected
      while not expected do
        local date = os.date("!*t", time)
        local by_day, by_weekday = day.set[date.day], weekday.set[date.wday - 1]
        local wanted = by_day or by_weekday
        if day.starred or weekday.starred then wanted = by_day and by_weekday end
        for offset = 0, wanted and month.set[date.month] and 1439 or -1 do
          if hour.set[math.floor(offset / 60)] and minute.set[offset % 60] and time + offset * 60 > after then
            expected = expected or time + offset * 60
          end
        end
        time = time + 86400
      end
      assert.equal(expected, cron.next(assert(cron.parse(text)), after), text .. " after " .. after)
    end
  end)
end)

describe("schedules", function()
  local function start(expression)
    return Host.start({
      config = { schedules = {
        tick = { cron = expression, destination = "ticks", body = { job = "sweep" }, headers = { region = "EU" } },
      } },
      listeners = { ticks = [[return {
        activationConfig = { destinationLookup = "ticks" },
        migrations = { ticks = "CREATE TABLE ticks (time INTEGER, text)" },
        onMessage = function(message, ctx)
          local properties = message.properties
          ctx.db:exec("INSERT INTO ticks VALUES (?, ?)", properties.scheduledTime,
            table.concat({ properties.schedule, properties.region, message:json().job, message.contentType }, " "))
        end,
      }]] },
    })
  end

  local function times(host)
    return host:column("SELECT time FROM ticks ORDER BY rowid")
  end

  it("fire each time once, through kills and reloads", function()
    local host = start("* * * * * *")
    host:eventually(function()
      host:kill()
      host:restart():reload()
      return #times(host) >= 2
    end)
    assert.equal(0, host:value("SELECT count(*) - count(DISTINCT time) FROM ticks"))
    assert.same({ "tick EU sweep application/json" }, host:column("SELECT DISTINCT text FROM ticks"))
  end)

  it("catch up once after downtime, and go on by themselves", function()
    local host = start("* * * * * *")
    host:stop()
    local stopped = os.time()
    system.eventually(function() return os.time() >= stopped + 3 end)
    host:restart()
    local function count(comparison)
      return host:value(("SELECT count(*) FROM ticks WHERE time / 1000 " .. comparison):format(stopped, stopped + 3))
    end
    host:eventually(function() return count("> max(%d, %d)") > 0 end)
    assert.is_true(count("BETWEEN %d + 1 AND %d") <= 1)
    assert.is_true(count("<= max(%d, %d)") >= 1)
  end)

  it("catch up once under a new name too, which a copy does not", function()
    local yearly = { cron = "@yearly", destination = "years" }
    local host = Host.start({ config = { schedules = { old = yearly } } })
    host:eventually(function() return host:value("SELECT 1 FROM moonbean_values WHERE key GLOB 'sched*'") == 1 end)
    host:stop()
    host:query([[UPDATE moonbean_values SET value = '1000000000' || substr(CAST(value AS TEXT), 11)
      WHERE key GLOB 'sched*']])
    for _, plan in ipairs({ { new = yearly, twin = yearly }, { old = yearly } }) do
      host:configure({ schedules = plan })
      host:restart():reload()
      assert.equal(1, host:depth("years"))
    end
  end)

  it("keep to their zone's clock, and count afresh when the zone is changed", function()
    local function plan(zone) return { new_year = { cron = "@yearly", timezone = zone, destination = "years" } } end
    local host = Host.start({ config = { schedules = plan("asia/kathmandu") } })
    local function set_back()
      host:eventually(function() return host:value("SELECT 1 FROM moonbean_values WHERE key GLOB 'sched*'") == 1 end)
      host:stop()
      host:query([[UPDATE moonbean_values SET value = '1000000000' || substr(CAST(value AS TEXT), 11)
        WHERE key GLOB 'sched*']])
    end
    set_back()
    host:restart()
    local properties = listeners.await(host, "years", 1)[1].properties
    assert.equal("2001-12-31 18:15:00", os.date("!%F %T", properties.scheduledTime / 1000))
    set_back()
    host:configure({ schedules = plan("Europe/Paris") })
    host:restart():reload()
    assert.equal(1, host:depth("years"))
  end)

  it("go quiet once their years are over, and the others go on", function()
    local host = Host.start({ config = { schedules = {
      past = { cron = "0 0 0 1 1 ? 2020", destination = "past" },
      tick = { cron = "* * * ? * * *", destination = "ticks" },
    } } })
    host:eventually(function() return host:depth("ticks") > 0 end)
    host:restart():reload()
    assert.equal(0, host:depth("past"))
  end)

  it("show in the status and the metrics, and a finished one is pointed out", function()
    local host = Host.start({ config = { schedules = {
      future = { cron = "0 0 9 1 7 ? 2150", timezone = "europe/paris", destination = "a" },
      past = { cron = "0 0 0 1 1 ? 2020", destination = "a" },
    } } })
    host:await_log("the schedule past has no time left")
    host:eventually(function()
      assert.matches("future +0 0 9 1 7 %? 2150 +Europe/Paris +/queue/a +2150%-07%-01T07:00:00Z",
        host:command({ "status" }).stdout)
    end)
    assert.matches('moonbean_schedule_next_time_seconds{schedule="future"} 5695945200\n',
      select(2, host:request("GET", "/metrics")), 1, true)
  end)

  it("name a zone that is none, or is not what it seems", function()
    for zone, cause in pairs({
      ["Europe/Pariss"] = "'Europe/Pariss' is not a time zone; did you mean Europe/Paris?",
      est = "est has no summer time: write America/New_York",
      CEST = "'CEST' is not a time zone; an abbreviation is ambiguous",
    }) do
      local plan = { a = { cron = "@daily", timezone = zone, destination = "a" } }
      local host = Host.new({ config = { schedules = plan } })
      local result = host:command({ "check", "--conf", "moonbean.lua" })
      assert.matches("schedules.a.timezone: " .. cause, result.stdout .. result.stderr, 1, true)
    end
  end)

  it("are checked with the configuration", function()
    local host = Host.new({ config = { schedules = { nightly = { cron = "0 25 * * *", destination = "a" } } } })
    local result = host:command({ "check", "--conf", "moonbean.lua" })
    assert.matches("schedules.nightly.cron: '25' is not a valid hour", result.stdout .. result.stderr, 1, true)
    host:configure({ schedules = { nightly = { cron = "@daily", destination = "a", headers = { ttl = "soon" } } } })
    result = host:command({ "check", "--conf", "moonbean.lua" })
    assert.matches("schedules.nightly.headers: ttl", result.stdout .. result.stderr, 1, true)
  end)
end)
