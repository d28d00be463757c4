local cron = require("moonbean.host.cron")
local system = require("spec.support.system")
local testing = require("moonbean.testing")
local time = require("moonbean.time")
local zones = require("moonbean.common.zones")

local MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
-- Half-hour and two-hour savings, negative ones, changes at midnight and past 24:00, skipped days,
-- offsets with seconds, the southern hemisphere, and Ramadan's listed years.
local ODD_ZONES = {
  "Europe/Paris", "America/New_York", "Europe/Dublin", "Australia/Lord_Howe", "Antarctica/Troll", "Pacific/Apia",
  "Pacific/Kiritimati", "Pacific/Chatham", "Asia/Kathmandu", "America/St_Johns", "America/Santiago", "America/Nuuk",
  "Asia/Jerusalem", "Asia/Gaza", "Africa/Casablanca", "Africa/Monrovia", "America/Havana", "Africa/Cairo",
}

-- The last second before each change, and the first after it.
local function zdump(zone, years)
  local lines = {}
  local function iso(month, day, clock, year)
    return ("%s-%02d-%02dT%s"):format(year, (MONTHS:find(month) + 2) / 3, day, clock)
  end
  local date = "%a+ (%a+) +(%d+) (%S+) (%d+)"
  for line in assert(io.popen(("zdump -V -c %s %s"):format(years, zone))):read("*a"):gmatch("[^\n]+") do
    local abbreviation, dst, offset = line:match("(%S+) isdst=(%d) gmtoff=(%S+)$")
    lines[#lines + 1] = {
      ms = assert(time.parse(iso(line:match(date .. " UT =")) .. "Z")), wall = iso(line:match("= " .. date)),
      abbreviation = abbreviation, dst = dst == "1", offset = tonumber(offset),
    }
  end
  return lines
end

local function check_against_zdump(zone, years)
  local lines = zdump(zone, years)
  for _, line in ipairs(lines) do
    local fields, text = time.fields(line.ms, zone), time.format(line.ms, zone)
    if text:sub(1, 19) ~= line.wall or fields.offset ~= line.offset or fields.dst ~= line.dst
      or fields.abbreviation ~= line.abbreviation or time.parse(text) ~= line.ms
      or time.fromFields(fields, zone) ~= line.ms then
      error(("%s at %s: got %s %s"):format(zone, line.wall, text, fields.abbreviation))
    end
  end
  return #lines
end

describe("moonbean.time", function()
  it("agrees with zdump at every change of odd zones, from 1900 to 2110 and in 2400", function()
    for _, zone in ipairs(ODD_ZONES) do
      assert.is_true(check_against_zdump(zone, "1900,2110") > 0, zone)
    end
    assert.are.equal(8, check_against_zdump("Europe/Paris", "2399,2401"))
  end)

  it("agrees with zdump in every zone, now and after 2037", function()
    local count = 0
    for zone in system.read("/usr/share/zoneinfo/tzdata.zi"):gmatch("\nZ (%S+)") do
      count = count + check_against_zdump(zone, "2022,2040")
    end
    assert.is_true(count > 5000)
  end)

  it("agrees with the C library's calendar, both ways", function()
    math.randomseed(5)
    for _ = 1, 20000 do
      local seconds = math.random(-30610224000, 253402300799)
      local date, text = os.date("!*t", seconds), os.date("!%Y-%m-%dT%H:%M:%S.007Z", seconds)
      assert(time.format(seconds * 1000 + 7) == text and time.parse(text) == seconds * 1000 + 7, text)
      assert(time.fields(seconds * 1000).weekday % 7 + 1 == date.wday, text)
      for _, form in ipairs({ "!%G-W%V-%uT%H%M%SZ", "!%Y-%jT%H:%M:%SZ" }) do
        assert(time.parse(os.date(form, seconds)) == seconds * 1000, text)
      end
    end
  end)

  it("reads times as programs write them", function()
    for text, wanted in pairs({
      ["2031-03-30T14:05:09Z"] = "14:05:09.000",
      [" 2031-03-30t14:05:09.5z\r\n"] = "14:05:09.500",
      ["2031-03-30T14:05:09,123999999999Z"] = "14:05:09.123",
      ["2031-03-30T14:05:09.029Z"] = "14:05:09.029",
      ["2031-03-30 16:05:09.25+02"] = "14:05:09.250",
      ["2031-03-30 10:35:09 -0330"] = "14:05:09.000",
      ["2031-03-30 14:05:09 UTC"] = "14:05:09.000",
      ["20310330T140509Z"] = "14:05:09.000",
      ["2031-03-30T19:50+05:45"] = "14:05:00.000",
      ["2031-03-30T14.5Z"] = "14:30:00.000",
      ["2031-03-29T24:00:00Z"] = "00:00:00.000",
      ["2031-03-30T23:59:60Z"] = "23:59:59.000",
      ["2031-03-30T16:05:09+02:00[Europe/Paris]"] = "14:05:09.000",
      ["2031-03-30T16:05:09[Europe/Paris]"] = "14:05:09.000",
    }) do
      assert.are.equal("2031-03-30T" .. wanted .. "Z", time.format(assert(time.parse(text))), text)
    end
    assert.are.equal(time.parse("2031-03-29T23:00Z"), time.parse("2031-03-30", "Europe/Paris"))
    assert.are.equal(time.parse("2031-03-30T12:00Z"), time.parse("2031-03-30T12:00Z", "Europe/Paris"))
  end)

  it("says why a text is no time", function()
    for text, cause in pairs({
      ["2031-03-30T14:05:09"] = "has no offset",
      ["2031-03-30"] = "has no offset",
      ["2031-02-29T00:00Z"] = "no such date",
      ["2031-13-01T00:00Z"] = "no such date",
      ["2031-366T00:00Z"] = "no such date",
      ["2031-W53-1T00:00Z"] = "no such date",
      ["2031-03-30T24:00:01Z"] = "no such time of day",
      ["2031-03-30T12:60Z"] = "no such time of day",
      ["2031-03-30T12:00 EST"] = "expected Z or an offset",
      ["2031-03-30T12:00+25:00"] = "expected Z or an offset",
      ["2031-03-30T12:00:00 02:00"] = "expected Z or an offset",
      ["2031-03-30T12:00[Mars/Olympus]"] = "is not a time zone",
      ["2031-03-30T12:00:00.Z"] = "expected ISO 8601",
      ["03/30/2031"] = "expected ISO 8601",
      ["1932645909"] = "expected ISO 8601",
      [""] = "expected ISO 8601",
      [1932645909] = "expected a time as text",
    }) do
      local value, problem = time.parse(text)
      assert.is_nil(value, text)
      assert.matches(cause, problem, 1, true)
    end
  end)

  it("takes a repeated wall time as the first, and moves a skipped one on", function()
    local function shown(text, zone) return time.format(time.parse(text, zone), zone) end
    assert.are.equal("2031-10-26T02:30:00.000+02:00", shown("2031-10-26T02:30", "Europe/Paris"))
    assert.are.equal("2031-03-30T03:30:00.000+02:00", shown("2031-03-30T02:30", "Europe/Paris"))
    assert.are.equal("2011-12-31T12:00:00.000+14:00", shown("2011-12-30T12:00", "Pacific/Apia"))
  end)

  it("counts in days and months through its fields", function()
    local fields = time.fields(time.parse("2031-03-29T09:00", "Europe/Paris"), "Europe/Paris")
    fields.day = fields.day + 1
    assert.are.equal(time.parse("2031-03-30T09:00+02:00"), time.fromFields(fields, "Europe/Paris"))
    assert.are.equal(time.parse("2032-02-29T00:00Z"), time.fromFields({ year = 2031, month = 15, day = 0 }))
    assert.error_matches(function() time.fromFields({ year = 1, month = 1, day = 1, min = 5 }) end, "mean minute")
    assert.error_matches(function() time.fromFields({ year = 1, month = 1 }) end, "day: expected a whole number")
    assert.error_matches(function() time.fromFields({ year = 1, month = 1, day = 1.5 }) end, "day: expected")
  end)

  it("formats by a pattern, and takes a property's text", function()
    assert.are.equal("Thu 01:00 +0100 CET 0 %Z", time.format("999", "Europe/Paris", "%a %H:%M %z %Z %s %%Z"))
    assert.are.equal("1969-12-31T23:59:59.999Z", time.format(-1LL))
    assert.error_matches(function() time.format(1932645909000000) end, "is it in epoch milliseconds")
    assert.error_matches(function() time.format(nil) end, "expected a time in epoch milliseconds, got nil")
  end)

  it("finds a zone as people spell it, and names what is none", function()
    for name, offset in pairs({
      ["europe/PARIS"] = "+01:00", ["America/New York"] = "-05:00", [" us/eastern\n"] = "-05:00", utc = "Z",
      ["Asia/Calcutta"] = "+05:30", ["+05:45"] = "+05:45", ["UTC-3"] = "-03:00", ["Etc/GMT+3"] = "-03:00",
    }) do
      assert.are.equal(offset, time.format(0, name):sub(24), name)
    end
    for name, cause in pairs({
      Paris = "did you mean Europe/Paris?", PST = "an abbreviation is ambiguous", Europe = "is not a time zone",
      ["../../../etc/passwd"] = "is not a time zone", leapseconds = "is not a time zone", [""] = "is not a time zone",
    }) do
      assert.error_matches(function() time.format(0, name) end, cause, 1, true)
    end
  end)

  it("reads a file that has only its rule, and refuses one that is damaged or counts leap seconds", function()
    local tzif, directory = require("moonbean.common.tzif"), system.temporary_directory()
    local function compile(options)
      local command = ("/usr/sbin/zic %s -d %s /usr/share/zoneinfo/tzdata.zi 2>/dev/null"):format(options, directory)
      assert.are.equal(0, os.execute(command))
    end
    compile("-b slim")
    for _, name in ipairs({ "Europe/Paris", "Europe/Dublin", "America/Santiago", "Asia/Jerusalem" }) do
      local slim, whole = assert(zones.load(name)), assert(zones.load(name))
      slim.history = assert(tzif.parse(system.read(directory .. "/" .. name)))
      for seconds = 0, 2 ^ 31, 5e5 do
        assert(slim:period(seconds).offset == whole:period(seconds).offset, name .. " " .. seconds)
      end
    end
    local data = system.read(directory .. "/Europe/Paris")
    for length = 4, #data - 1, 7 do
      assert.are.same({ [2] = "its file is damaged" }, { tzif.parse(data:sub(1, length)) })
    end
    compile("-L /usr/share/zoneinfo/leapseconds")
    assert.matches("counts leap seconds", select(2, tzif.parse(system.read(directory .. "/Europe/Paris"))))
  end)

  it("follows the test kit's clock, in listeners that each keep their own zone", function()
    local path = system.temporary_directory() .. "/clock"
    system.write(path .. ".lua", [[
      local time = require("moonbean.time")
      return {
        activationConfig = { destinationLookup = "q", maxSession = 8 },
        onMessage = function(message, ctx)
          ctx:send("out", { zone = message.body, now = time.format(time.now(), message.body) })
        end,
      }]])
    local host, later = testing.start(path), time.now() + 400 * 86400e3
    for _, zone in ipairs(ODD_ZONES) do
      host:send("q", zone, { deliveryDelay = "400d" })
    end
    host:advance("401d")
    assert.is_true(time.now() > later)
    assert.are.equal(#ODD_ZONES, #host:messages("out"))
    for _, message in ipairs(host:messages("out")) do
      local seen = message:json()
      assert.near(later, time.parse(seen.now), 600e3)
      assert.are.equal(time.format(time.parse(seen.now), seen.zone), seen.now)
    end
  end)
end)

describe("a schedule in a time zone", function()
  local function firings(expression, name, after, count)
    local schedule, zone, at, shown = assert(cron.parse(expression)), zones.load(name), time.parse(after) / 1000, {}
    for index = 1, count do
      at = cron.next(schedule, at, zone)
      shown[index] = time.format(at * 1000, name, "%d %H:%M%z")
    end
    return table.concat(shown, ", ")
  end

  it("fires a skipped time just after the change, and a repeated one once", function()
    assert.are.equal("29 02:30+0100, 30 03:00+0200, 31 02:30+0200",
      firings("30 2 * * *", "Europe/Paris", "2031-03-29T00:00Z", 3))
    assert.are.equal("30 03:00+0200, 30 03:30+0200", firings("0,30 2,3 * * *", "Europe/Paris", "2031-03-30T00:00Z", 2))
    assert.are.equal("26 02:30+0200, 27 02:30+0100", firings("30 2 * * *", "Europe/Paris", "2031-10-25T12:00Z", 2))
    assert.are.equal("27 02:30+0100", firings("30 2 * * *", "Europe/Paris", "2031-10-26T02:10+01:00", 1))
    assert.are.equal("31 00:00+1400, 31 09:00+1400", firings("0 9 * * *", "Pacific/Apia", "2011-12-29T12:00-10:00", 2))
  end)

  it("fires under the test kit's clock, through a change, and with a connection too", function()
    local path = system.temporary_directory() .. "/nightly"
    system.write(path .. ".lua", [[return {
      activationConfig = { connectionFactoryLookup = "shop", destinationLookup = "nights" },
      onMessage = function(message, ctx)
        ctx:send("seen", { due = tonumber(message.properties.scheduledTime), now = require("moonbean.time").now() })
      end,
    }]])
    -- The Friday before the last Sunday of next year's March.
    local last = time.fields(time.fromFields({ year = time.fields(time.now()).year + 1, month = 3, day = 31 }))
    last.day = last.day - last.weekday % 7 - 2
    local options = { connections = { shop = { adapter = "postgres", url = "postgresql://127.0.0.1:1" } } }
    testing.start(path, options):advance(time.fromFields(last) - time.now())
    options.schedules = {
      nightly = { cron = "30 2 * * *", timezone = "Europe/Paris", destination = "nights", connection = "shop" },
    }
    local host = testing.start(path, options)
    host:advance("4d")
    local clocks = {}
    for index, message in ipairs(host:messages("seen")) do
      local seen = message:json()
      assert.near(seen.due + 30e3, seen.now, 30e3)
      clocks[index] = time.format(seen.due, "Europe/Paris", "%a %H:%M")
    end
    assert.are.same({ "Fri 02:30", "Sat 02:30", "Sun 03:00", "Mon 02:30" }, clocks)
  end)

  it("keeps its pace through a change if it fires in every hour", function()
    assert.are.equal("26 02:30+0200, 26 02:00+0100, 26 02:30+0100, 26 03:00+0100",
      firings("*/30 * * * *", "Europe/Paris", "2031-10-26T00:00Z", 4))
    assert.are.equal("30 01:30+0100, 30 03:30+0200", firings("30 * * * *", "Europe/Paris", "2031-03-30T00:00Z", 2))
  end)

  it("agrees with a clock that zdump's changes set, minute by minute", function()
    math.randomseed(11)
    for _, name in ipairs(ODD_ZONES) do
      local lines, zone = zdump(name, "1990,2045"), zones.load(name)
      for index = 2, #lines, 2 do
        local change, before, after = lines[index].ms / 1000, lines[index - 1].offset, lines[index].offset
        local first = change - 3 * 3600
        local hour, minute = math.floor((change + before) / 3600 + math.random(-1, 0)) % 24, math.random(0, 3) * 15
        local schedule = assert(cron.parse(("%d %d * * *"):format(minute, hour)))
        -- It fires when the latest time that the clock has shown passes its own.
        local latest, expected = first + before, {}
        for now = first + 60, change + 30 * 3600, 60 do
          local shown, due = now + (now < change and before or after), hour * 3600 + minute * 60
          if math.floor((shown - due) / 86400) > math.floor((latest - due) / 86400) then table.insert(expected, now) end
          latest = math.max(latest, shown)
        end
        for from = first, expected[#expected] - 1, 1799 do
          if from >= expected[1] then table.remove(expected, 1) end
          assert(cron.next(schedule, from, zone) == expected[1], ("%s %s %d"):format(name, lines[index].wall, from))
        end
      end
    end
  end)
end)
