local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")

describe("the error that a queue's status shows", function()
  it("is that of a message that is still in retry, and a failure's before a snooze", function()
    local host = Host.start({ listeners = { jobs = listeners.script(
      { destinationLookup = "jobs", redeliveryDelay = "10m" },
      'if message.body == "wait" then ctx:snooze("10m") end error(message.body, 0)') } })
    local function await(retrying, problem)
      host:eventually(function()
        local status = host:destination("jobs")
        assert.same({ retrying, problem }, { status.retrying, status.lastError })
      end)
    end
    for count, step in ipairs({ { "wait", "snoozed" }, { "one", "one" }, { "wait", "one" }, { "two", "two" } }) do
      host:send("jobs", step[1], { step = count })
      await(count, step[2])
    end
    host:json({ "purge", "jobs", "--selector", "step = 4" })
    await(3, "one")
    host:restart()
    assert.matches("/queue/jobs has 3 messages in retry: one", host:command({ "status" }).stdout, 1, true)
    host:json({ "purge", "jobs", "--selector", "step = 2" })
    await(2, "snoozed")
  end)
end)
