local Host = require("spec.support.host")
local stomp = require("spec.support.stomp")

describe("a retry that falls due while its own commit is ending #concurrent", function()
  it("still holds back the rest of its group", function()
    local host = Host.start({ listeners = {
      -- Its retries keep the timer busy.
      ticks = [[return {
        activationConfig = { destinationLookup = "ticks" },
        onMessage = function(message, ctx) ctx:snooze(500 + tonumber(message.body)) end,
      }]],
      -- Its rows make many commits end in a checkpoint.
      ballast = [[return {
        activationConfig = { destinationLookup = "ballast" },
        migrations = { a = "CREATE TABLE ballast (slot INTEGER PRIMARY KEY, filler)" },
        onMessage = function(_, ctx) ctx.db:exec("REPLACE INTO ballast VALUES (1, randomblob(300000))") end,
      }]],
      -- No group ever gets past its first message.
      grouped = [[return {
        activationConfig = { destinationLookup = "grouped", maxSession = 16 },
        onMessage = function(message, ctx)
          if message.body == "second" then return ctx:reject("it overtook the first") end
          ctx:sleep(1)
          ctx:snooze(1)
        end,
      }]],
    } })
    local messages = {}
    for n = 1, 5000 do
      messages[n] = { "ticks", tostring(n) }
    end
    host:send_all(messages)
    host:eventually(function() return host:listener("ticks").snoozed >= #messages end)
    host:json({ "pause", "ticks" })
    for group = 1, 10 do
      host:send("grouped", "first", { JMSXGroupID = group })
      host:send("grouped", "second", { JMSXGroupID = group })
    end
    local producer = stomp.connect(host)
    for _ = 1, 600 do
      producer:send("ballast")
    end
    assert.equal(0, host:depth("DLQ.grouped"))
  end)
end)
