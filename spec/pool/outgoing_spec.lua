local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")

local RUN_BODY = [[return assert(load("local message, ctx = ...; " .. message.body))(message, ctx)]]

describe("outgoing", function()
  it("gets what the handler returns, unless that is nil or the call fails", function()
    local host = Host.start({ listeners = {
      a = listeners.script({ destinationLookup = "q", outgoing = "out", maxSession = 1, maxDeliveries = 1 }, RUN_BODY),
    } })
    for _, code in ipairs({
      "return 'text'", "return nil", "return { n = 1 }, { correlationId = 'c' }", "return 12.5", "return false",
      "ctx:setRollbackOnly(); return 'undone'", "return print", "return 'x', 'why'", "message:reject('no'); return 'x'",
    }) do
      host:send("q", code)
    end
    local reasons, sent = {}, {}
    for index, letter in ipairs(listeners.await(host, "DLQ.q", 4)) do
      reasons[index] = letter.properties.deadLetterReason
    end
    for index, message in ipairs(listeners.browse(host, "out")) do
      sent[index] = { message.body, message.contentType, message.correlationId }
    end
    local JSON = "application/json"
    assert.same({ { "text" }, { '{"n":1}', JSON, "c" }, { "12.5", JSON }, { "false", JSON } }, sent)
    assert.matches("outgoing: what the handler returned: .*function", reasons[2])
    assert.matches("second result must be a table of options", reasons[3])
    assert.equal("no", reasons[4])
  end)

  it("sends one result for a batch, to an outside connection", function()
    local other = Host.start()
    local host = Host.start({
      config = { connections = { other = { adapter = "stomp", url = other.stomp_url } } },
      listeners = { a = [[return {
        activationConfig = { destinationLookup = "q", batchSize = 3, batchWait = "1h",
          outgoing = { destination = "counts", connection = "other" } },
        onMessages = function(messages) return #messages end,
      }]] },
    })
    host:send_all({ { "q", "a" }, { "q", "b" }, { "q", "c" } })
    assert.equal("3", listeners.await(other, "counts", 1)[1].body)
  end)

  it("and the keys of batches are checked", function()
    local ONE, MANY = "onMessage = print", "onMessages = print"
    for wanted, case in pairs({
      ["onMessage: is required"] = { "", "" },
      ["onMessages: takes the place of onMessage"] = { "", ONE .. ", " .. MANY },
      ["batchSize: needs onMessages"] = { "batchSize = 5", ONE },
      ["batchSize: expected at most 10000"] = { "batchSize = 20000", MANY },
      ["outgoing: is the listener's own destination"] = { "outgoing = '/queue/q'", ONE },
      ["outgoing.connection: the configuration has no connection x"] = {
        "outgoing = { destination = 'a', connection = 'x' }", ONE },
    }) do
      local host = Host.new({
        listeners = { a = ("return { activationConfig = { destinationLookup = 'q', %s }, %s }"):format(unpack(case)) },
      })
      local result = host:command({ "check", "--listeners", host.listeners_dir })
      assert.matches(wanted, result.stdout .. result.stderr, 1, true)
    end
  end)
end)
