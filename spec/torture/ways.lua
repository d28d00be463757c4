-- The ways in, each with the promise that the manual makes for it. A way has:
--
--   open(client)   a channel, or nil if there is none yet. That has send(unit, bodies), and may have
--                  close() and poll(), which is false once it has broken
--   pause          the mean time between units, in seconds
--   batch, window  the most messages in a unit, and the most units that await an answer
--   aborts         some units are taken back by the client
--   order          true if a group's order holds; "first send" if only among units that went once
--   entry          the activationConfig of a listener that passes its messages on to the queue `in`
--   adapter        the client is confirmed by another system, which the host then reads
--   repeats        it has no dedup id, so the entry uses ctx:once
--   lossy          it has no confirm, so a message may go with a host that stops
--   configure(config, scenario)
local json = require("dkjson")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")
local wire = require("spec.torture.wire")

local ways = {}

local function on_host(port, protocol)
  return function(client) return wire.open(client.scenario.host[port], protocol, client) end
end

--- A SEND frame for each body. `headers(index)` gives what else it has.
local function sends(unit, bodies, headers)
  local frames = {}
  for index, body in ipairs(bodies) do
    local all = headers(index)
    all.destination, all.JMSXGroupID = "in", unit.group
    frames[index] = stomp.frame("SEND", all, body)
  end
  return table.concat(frames)
end

-- Receipts come in order. An ERROR refuses its frame and those after it; those before took effect.
local function stomp_answer(client, input, position)
  local frame, after = stomp.parse(input, position)
  local id = frame and tonumber(frame.headers["receipt-id"])
  if id and frame.command == "RECEIPT" then
    assert(id == client.unanswered[1].id, "a receipt is out of order")
    client:confirm()
  elseif id then
    while client.unanswered[1].id ~= id do
      client:confirm()
    end
    while client.unanswered[1] do
      client:refuse(nil, frame.headers.code, frame.body)
    end
  end
  return after
end

local function over_stomp(request)
  return on_host("stomp_port", {
    greeting = stomp.frame("CONNECT", { ["accept-version"] = "1.2" }), request = request, answer = stomp_answer,
  })
end

ways.stomp = {
  pause = 0.002, window = 200, order = true,
  open = over_stomp(function(unit, bodies)
    return sends(unit, bodies, function() return { receipt = unit.id, ["dedup-id"] = unit.key } end)
  end),
}

ways.stomp_transaction = {
  pause = 0.015, batch = 5, window = 20, aborts = true, order = true,
  open = over_stomp(function(unit, bodies)
    local function headers(index) return { transaction = unit.key, ["dedup-id"] = unit.key .. ":" .. index } end
    return stomp.frame("BEGIN", { transaction = unit.key }) .. sends(unit, bodies, headers)
      .. stomp.frame(unit.abort and "ABORT" or "COMMIT", { transaction = unit.key, receipt = unit.id })
  end),
}

local REQ, PUSH = 0x30, 0x50

local function over_nng(request)
  return on_host("nng_port", {
    greeting = wire.nng_greeting(REQ),
    request = function(unit, bodies) return wire.nng_message(request(unit, bodies), unit.id) end,
    answer = function(client, input, position)
      local after, id, text = wire.nng_reply(input, position)
      local frame = id and stomp.parse(text)
      if frame and frame.command == "RECEIPT" then
        client:confirm(id)
      elseif frame then
        client:refuse(id, frame.headers.code, frame.body)
      end
      return after
    end,
  })
end

-- A refusal does not stop the requests behind it, so they overtake one that is sent again.
ways.nng = {
  pause = 0.005, window = 50, order = "first send",
  open = over_nng(function(unit, bodies)
    return sends(unit, bodies, function() return { ["dedup-id"] = unit.key } end)
  end),
}

ways.nng_batch = {
  pause = 0.04, batch = 16, order = true,
  open = over_nng(function(unit, bodies)
    return stomp.frame("CONNECT", { ["dedup-id"] = unit.key }) .. sends(unit, bodies, function() return {} end)
  end),
}

local function http_answer(client, input, position)
  local head_end = select(2, input:find("\r\n\r\n", position, true))
  local head = head_end and input:sub(position, head_end):lower()
  local after = head and head_end + 1 + head:match("\ncontent%-length: (%d+)")
  if not after or after > #input + 1 then return nil end
  local body = input:sub(head_end + 1, after - 1)
  if head:find("^http/1.1 2") then client:confirm() else client:refuse(nil, json.decode(body).code, body) end
  return after
end

local POST = "POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Type: %s\r\nIdempotency-Key: %s\r\n"
  .. "Content-Length: %d\r\n\r\n"

local function over_http(port, path, content_type)
  return on_host(port, {
    request = function(unit, bodies)
      local body = table.concat(bodies, "\n")
      return POST:format(path:format(unit.group), content_type, unit.key, #body) .. body
    end,
    answer = http_answer,
  })
end

ways.http = {
  pause = 0.005, order = true,
  open = over_http("http_port", "/queue/in?JMSXGroupID=%s", "application/json"),
}

ways.http_lines = {
  pause = 0.04, batch = 16, order = true,
  open = over_http("http_port", "/queue/in?JMSXGroupID=%s", "application/jsonl"),
}

ways.webhook = {
  pause = 0.01, order = true, repeats = true,
  entry = { destinationLookup = "hooks", maxSession = 1 },
  open = over_http("webhook_port", "/hook", "application/json"),
  configure = function(config, scenario)
    scenario.host.webhook_port = system.free_port()
    config.webhookUrl, config.webhooks = "http://127.0.0.1:" .. scenario.host.webhook_port, { ["/hook"] = "hooks" }
  end,
}

local OUTBOX_ROW = "INSERT INTO moonbean_outbox (destination, body, headers)"
  .. " VALUES ('in', '%s', json_object('JMSXGroupID', '%s', 'dedup-id', '%s:%d'));"

local SQL = {
  request = function(unit, bodies)
    local rows = {}
    for index, body in ipairs(bodies) do
      rows[index] = OUTBOX_ROW:format(body, unit.group, unit.key, index)
    end
    return ("BEGIN IMMEDIATE; %s %s\n"):format(table.concat(rows), unit.abort and "ROLLBACK" or "COMMIT")
  end,
  answer = function(client, input, position)
    local line, after = input:match("^(.-)\n()", position)
    if line == "ok" then client:confirm() elseif line then client:refuse(nil, line:match("^%S+"), line) end
    return after
  end,
}

ways.outbox = {
  pause = 0.02, batch = 4, aborts = true, order = true,
  open = function(client) return wire.open(client.scenario.outside:port(), SQL, client) end,
}

-- The command's failure does not say that nothing was stored, so it leaves the unit in doubt.
ways.command = {
  pause = 0.15, batch = 30, order = true,
  open = function(client)
    local process
    return {
      send = function(unit, bodies)
        process = client.scenario.host:spawn({ "send", "in", "--lines", "-", "--group", unit.group,
          "--dedup-id", unit.key }, { stdin = table.concat(bodies, "\n") })
      end,
      poll = function()
        if not process or process:running() then return true end
        assert(process.status <= 1, process:stderr())
        if process.status == 0 then client:confirm() else client:doubt() end
        process = nil
        return true
      end,
    }
  end,
}

--- The way through an adapter. `deliver(client, unit, bodies)` returns once the other system has the unit.
local function adapter(name, connection, way, deliver)
  way.adapter, way.entry.connectionFactoryLookup = true, name
  function way.configure(config) config.connections[name] = connection end
  way.open = way.open or function(client)
    return {
      send = function(unit, bodies)
        deliver(client, unit, bodies)
        client:confirm()
      end,
    }
  end
  return way
end

ways.files = adapter("files", { adapter = "files", directory = ".", settleTime = 10, pollInterval = 10 }, {
  pause = 0.02, order = true, entry = { destinationLookup = "drop", maxSession = 1 },
}, function(client, unit, bodies)
  local draft = client.scenario.host:write("drop/.draft", bodies[1])
  assert(os.rename(draft, (draft:gsub("%.draft$", ("%09d"):format(unit.id)))))
end)

--- A PUSH program, which feeds the nng adapter.
function ways.push()
  local port = system.free_port()
  return adapter("push", { adapter = "nng", socket = "pull", listen = "tcp://127.0.0.1:" .. port }, {
    pause = 0.005, order = true, lossy = true, entry = { destinationLookup = "pushed", maxSession = 1 },
    open = function(client)
      return wire.open(port, {
        greeting = wire.nng_greeting(PUSH),
        request = function(_, bodies)
          client:confirm()
          return wire.nng_message(bodies[1])
        end,
        answer = function(_, input, position) return wire.nng_reply(input, position) end,
      }, client)
    end,
  })
end

--- A producer on one of spec/brokers. Order is promised where `sessions` is 1.
function ways.broker(broker, destination, sessions)
  broker:create(destination)
  return adapter(destination, broker.connection, {
    pause = 0.5, batch = 100, order = sessions == 1,
    entry = { destinationLookup = destination, subscriptionName = destination, maxSession = sessions },
  }, function(_, _, bodies)
    local messages = {}
    for index, body in ipairs(bodies) do
      messages[index] = { body }
    end
    broker:publish(destination, messages)
  end)
end

return ways
