local Host = require("spec.support.host")
local disk = require("spec.torture.disk")

local LISTENER = [[return {
  activationConfig = { destinationLookup = "in", redeliveryDelay = "300ms", maxDeliveries = 2 },
  migrations = { seen = "CREATE TABLE seen (body, timestamp)" },
  onMessage = function(message, ctx)
    if message.body == "retried" and not message.redelivered then error("not yet") end
    if message.body == "sleeping" then ctx:sleep(300) end
    if message.properties.after then
      return ctx:schedule(message.body, tonumber(message.properties.after), "in", message.body)
    end
    if message.body == "once" and not ctx:once("key", "1h") then return end
    ctx.db:exec("INSERT INTO seen VALUES (?, ?)", message.body, message.timestamp)
  end,
}]]

local DAY = 86400

-- libfaketime and the sanitizers both take over the clock's functions.
describe("a wall clock that steps #resources", function()
  local function set_clock(host, offset_seconds)
    assert(os.rename(host:write("clock.draft", ("%+d\n"):format(offset_seconds)), host.dir .. "/clock"))
  end

  local function start()
    local host = Host.new({
      listeners = { seen = LISTENER },
      wrapper = disk.fake_clock("FAKETIME_TIMESTAMP_FILE=clock", "FAKETIME_NO_CACHE=1"),
    })
    set_clock(host, 0)
    return host:restart()
  end

  -- A step forwards while the host is down cannot be told from time passing.
  for name, case in pairs({
    ["forwards"] = { step = 30 * DAY },
    ["backwards"] = { step = -30 * DAY },
    ["backwards while the host is down"] = { step = -30 * DAY, restarting = true },
  }) do
    it(name .. " neither expires, strands nor repeats a message", function()
      local host = start()
      host:send_all({
        { "idle", "alive", { ttl = 3600000 } },
        { "in", "distant", { delay = 3600000 } },
        { "in", "delayed", { delay = 300 } },
        { "in", "distant timer", { after = 3600000 } },
        { "in", "timer", { after = 300 } },
        { "in", "retried" },
        { "in", "sleeping" },
        { "in", "once" },
        { "in", "unique", { ["dedup-id"] = "1" } },
      })
      if case.restarting then host:stop() end
      set_clock(host, case.step)
      if case.restarting then host:restart() end
      host:send_all({
        { "in", "once" },
        { "in", "unique", { ["dedup-id"] = "1" } },
        { "in", "after", { delay = 50 } },
      })
      host:eventually(function() return host:value("SELECT count(*) FROM seen WHERE body = 'timer'") == 1 end)
      host:eventually(function() return host:depth("in") == 1 end)
      local seen = host:column("SELECT body FROM seen ORDER BY 1")
      assert.same({ "after", "delayed", "once", "retried", "sleeping", "timer", "unique" }, seen)
      assert.near(os.time() + case.step, host:value("SELECT timestamp FROM seen WHERE body = 'after'") / 1000, 120)
      assert.equal("alive", host:json({ "browse", "idle" }).messages[1].body)
      host:stop()
    end)
  end
end)
