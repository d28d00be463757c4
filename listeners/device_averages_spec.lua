local testing = require("moonbean.testing")

describe("the device averages listener", function()
  local host, minute

  local function read(device, second, value)
    host:send("readings", { device = device, at = minute + second * 1000, value = value })
  end

  local function published(topic, field)
    local found = {}
    for index, message in ipairs(host:messages("/topic/devices." .. topic)) do
      found[index] = message:json().device .. " " .. message:json()[field]
    end
    table.sort(found)
    return found
  end

  -- Each test begins as a minute does.
  before_each(function()
    host = testing.start("device_averages")
    host:send("clock", "")
    local now = host:messages("clock")[1].timestamp
    minute = now - now % 60000 + 60000
    host:advance(minute - now)
  end)

  it("publishes one average for each device when its minute is over", function()
    read("a", 1, 10)
    read("b", 2, 7)
    read("a", 3, 20)
    host:advance("1m")
    assert.same({}, published("average", "average"))
    host:advance("15s")
    assert.same({ "a 15", "b 7" }, published("average", "average"))
  end)

  it("corrects an average for a late reading, and sets aside one that is too late", function()
    read("a", 1, 10)
    host:advance("3m")
    read("a", 59, 30)
    assert.same({ "a 10", "a 20" }, published("average", "average"))
    host:advance("1h")
    read("a", 30, 99)
    assert.matches("over an hour", host:deadLetters()[1].reason)
  end)

  it("raises one alarm for a device that is silent for five minutes", function()
    read("quiet", 0, 1)
    for minutes = 0, 16, 4 do
      read("busy", minutes * 60, 1)
      host:advance("4m")
    end
    assert.same({ "quiet " .. minute }, published("silent", "since"))
  end)
end)
