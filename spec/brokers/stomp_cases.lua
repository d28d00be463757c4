-- What each STOMP broker's own cases share. See stomp_contracts.lua.
local Host = require("spec.support.host")
local common = require("spec.brokers.common")

local cases = {}

--- Starts a listener on that destination, and waits until it has subscribed.
function cases.listen(contract, lookup, activation, more)
  activation = activation or {}
  activation.destinationLookup = lookup
  local host = contract.start(activation, more)
  common.await_state(host, "inbound", "connected")
  return host
end

--- Starts a listener whose connection has further keys.
function cases.start_with(contract, keys, activation, more)
  local host = contract.new_host(activation, more)
  host:configure({ connections = { outside = require("pl.tablex").union(contract.current().connection, keys) } })
  return host:restart()
end

--- Returns a host, and a function that has it `ctx:send` to the broker.
function cases.sender(broker)
  local host = Host.start({
    config = { connections = { outside = broker.connection } },
    listeners = { sender = [[return {
      activationConfig = { destinationLookup = "local", maxSession = 1 },
      onMessage = function(message, ctx)
        local send = message:json()
        send.options.connection = "outside"
        ctx:send(send.to, send.body, send.options)
      end,
    }]] },
  })
  return host, function(to, body, options)
    host:send("local", require("dkjson").encode({ to = to, body = body, options = options or { priority = 4 } }))
  end
end

--- Waits for that many dead letters, and returns them.
function cases.letters(host, queue, count)
  host:eventually(function() return host:depth(queue) == count end, 60)
  return host:json({ "dlq", "show" }).messages
end

return cases
