-- Listeners for the specs of the listener API.
local json = require("dkjson")
local pretty = require("pl.pretty")
local url = require("socket.url")

local listeners = {}

--- A listener's source. `body` is onMessage's, and `members` are more of the table's, as source.
function listeners.script(activation, body, members)
  return ("return { activationConfig = %s, %s\nonMessage = function(message, ctx)\n%s\nend }")
    :format(pretty.write(activation, ""), members and members .. "," or "", body)
end

--- A listener that runs each message's `code` property, or else its body, as its handler.
function listeners.probe(activation, members)
  activation.maxDeliveries = activation.maxDeliveries or 1
  return listeners.script(activation, [[
    local code = "local message, ctx, json = ...; " .. (message.properties.code or message.body)
    local value = assert(load(code, "=case"))(message, ctx, require("moonbean.json"))
    ctx:send("results", { value = value }, { correlationId = message.correlationId })
  ]], members)
end

function listeners.browse(host, queue, selector)
  local path = "/api/browse?limit=1000&destination=" .. queue
  if selector then path = path .. "&selector=" .. url.escape(selector) end
  local status, body = host:request("GET", path)
  if status == 404 then return {} end
  assert(status == 200, body)
  return json.decode(body).messages
end

--- Waits for a queue to hold exactly `count` messages, and returns them.
function listeners.await(host, queue, count, selector)
  return host:eventually(function()
    local messages = listeners.browse(host, queue, selector)
    assert(#messages == count, ("%s holds %d messages, not %d"):format(queue, #messages, count))
    return messages
  end)
end

local cases = 0

-- Returns what the code returned, or else nil and its dead letter's properties.
local function try(host, queue, code, headers, body)
  cases = cases + 1
  local all, selector = { ["correlation-id"] = "case" .. cases }, ("JMSCorrelationID = 'case%d'"):format(cases)
  for name, value in pairs(headers or {}) do
    all[name] = value
  end
  all.code = body and code
  host:send(queue, body or code, all)
  local ending = host:eventually(function()
    return listeners.browse(host, "results", selector)[1] or listeners.browse(host, "DLQ." .. queue, selector)[1]
  end)
  if ending.properties.deadLetterReason then return nil, ending.properties end
  return json.decode(ending.body).value
end

--- Has the probe on `queue` run code that must succeed, and returns its value.
function listeners.run(host, queue, code, headers, body)
  local value, dead = try(host, queue, code, headers, body)
  assert(not dead, dead and dead.deadLetterReason)
  return value
end

--- Has it run code that must be dead-lettered, and returns the reason and the trace.
function listeners.fail(host, queue, code, headers, body)
  local _, dead = try(host, queue, code, headers, body)
  assert(dead, "the handler succeeded: " .. code)
  return dead.deadLetterReason, dead.deadLetterTrace
end

return listeners
