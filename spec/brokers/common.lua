-- What the specs of outside brokers share. Each broker module returns objects with these members:
--
--   connection                     for the host's configuration
--   :start(), :stop()              stop is abrupt, and what was confirmed survives it
--   :create(name)                  makes a destination
--   :publish(name, messages)       `{ body, headers }` entries, confirmed when it returns
--   :read(name, count)             `{ body = , headers = }` entries, in order
--
-- adapter_contract_spec.lua runs on a list of entries with these members:
--
--   name                           its tag
--   new()                          returns a broker that is not started
--   passes_headers                 it gives no header of ours a meaning
--   keeps_nul                      a header may hold a NUL
--   selects_on_topics              a selector needs a /topic/ there
--   hopeless_destination           where a send can never go, if not "/no such/place"
--   more(contract)                 declares further cases, with the contract's helpers
local Host = require("spec.support.host")
local pretty = require("pl.pretty")
local socket = require("socket")
local system = require("spec.support.system")

local common = {}

function common.await_port(port, process)
  system.eventually(function()
    assert(socket.connect("127.0.0.1", port)):close()
  end, 180, function() return "\n" .. process:stdout():sub(-3000) .. process:stderr():sub(-3000) end)
end

function common.run(argv, stdin)
  local result = system.run(argv, { stdin = stdin, seconds = 120 })
  assert(result.status == 0, table.concat(argv, " ") .. "\n" .. result.stderr)
  return result.stdout
end

--- A new self-signed certificate for one name. Returns the paths as a `tls` table.
function common.certificate(name)
  local directory = system.temporary_directory()
  local paths = { certificate = directory .. "/certificate.pem", key = directory .. "/key.pem" }
  common.run({ "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes",
    "-days", "2", "-subj", "/CN=" .. name, "-keyout", paths.key, "-out", paths.certificate,
    "-addext", "subjectAltName=" .. (name:find("^%d") and "IP:" or "DNS:") .. name })
  return paths
end

--- Passes connections on a loopback port to a socat address, after ending TLS if there is a `tls`.
function common.relay(port, target, tls)
  local listen = tls and ("OPENSSL-LISTEN:%d,cert=%s,key=%s,verify=0"):format(port, tls.certificate, tls.key)
    or "TCP-LISTEN:" .. port
  common.await_port(port, system.spawn({ "socat", listen .. ",bind=127.0.0.1,reuseaddr,fork,nodelay", target }))
end

--- A command that runs a shell script with a network of its own, and ends every process in it on exit.
function common.isolated(script, ...)
  return { "unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child",
    "sh", "-c", 'PATH="$PATH:/usr/sbin"; ip link set lo up; ' .. script, "sh", ... }
end

--- Returns a system.spawn for one process at a time, which lasts as long as the present block, even
--- if a test starts it.
function common.keeper()
  local scope
  system.defer(function() if scope then scope() end end)
  return function(argv, options)
    if scope then scope() end
    local defer, actions = system.defer, {}
    system.defer = function(action) table.insert(actions, 1, action) end
    local process = system.spawn(argv, options)
    system.defer = defer
    scope = function()
      for _, action in ipairs(actions) do
        action()
      end
    end
    return process
  end
end

local serial = 0

--- A destination name that no other test has used.
function common.name()
  serial = serial + 1
  return "orders" .. serial
end

--- Messages whose bodies are the numbers from `first` to `last`.
function common.numbers(first, last, headers)
  local messages = {}
  for number = first, last do
    messages[#messages + 1] = { tostring(number), headers and headers(number) }
  end
  return messages
end

--- A listener on the connection `outside` that records each message in `seen`, then runs `more`.
function common.listener(activation, more)
  activation.connectionFactoryLookup = "outside"
  activation.redeliveryDelay = activation.redeliveryDelay or 20
  return ([[return {
    activationConfig = %s,
    migrations = { seen = "CREATE TABLE seen (body, id, attempt, destination)" },
    onMessage = function(message, ctx)
      local body = message.body
      %s
      ctx.db:exec("INSERT INTO seen VALUES (?, ?, ?, ?)", body, message.id, message.deliveryCount, message.destination)
      %s
    end,
  }]]):format(pretty.write(activation), (more or {}).before or "", (more or {}).after or "")
end

function common.seen(host)
  return host:column("SELECT body FROM seen ORDER BY rowid")
end

function common.await_count(host, count, seconds)
  host:eventually(function()
    local rows = host:value("SELECT count(*) FROM seen")
    assert(rows == count, ("%d rows, not %d"):format(rows, count))
  end, seconds or 90)
end

--- Waits for `count` different bodies after repeated kills. A message that was running at two of them
--- is dead-lettered as their cause, and is retried here; no other may be.
function common.await_survivors(host, count)
  host:eventually(function()
    local letters = host:json({ "dlq", "show" }).messages
    for _, letter in ipairs(letters) do
      assert(letter.properties.deadLetterReason:find("the host died twice"), letter.properties.deadLetterReason)
      host:json({ "dlq", "retry", letter.letterId })
    end
    return host:value("SELECT count(DISTINCT body) FROM seen") == count
  end, 120)
end

--- The status of the connection's link in that direction.
function common.link(host, direction, connection)
  for _, link in ipairs(host:status().connections) do
    if link.direction == direction and link.connection == (connection or "outside") then return link end
  end
  error("no " .. direction .. " link")
end

--- Waits for a link's state, and for its error to hold `text`. Returns its status.
function common.await_state(host, direction, state, text)
  return host:eventually(function()
    local link = common.link(host, direction)
    assert(link.state == state and (link.lastError or ""):find(text or "", 1, true), pretty.write(link))
    return link
  end, 90)
end

--- Waits until the inbound link has lost `count` messages, and says so wherever an operator looks.
function common.await_loss(host, count, text)
  host:eventually(function()
    local link = common.link(host, "inbound")
    assert(link.lost == count and link.lastLoss:find(text, 1, true), pretty.write(link))
  end)
  host:await_log("messages were lost")
  local status, metrics = host:command({ "status" }).stdout, select(2, host:request("GET", "/metrics"))
  assert(status:find(text, 1, true), status)
  assert(metrics:find('moonbean_connection_lost_total{[^}]*"inbound"[^}]*} ' .. count .. "\n"), metrics)
end

--- A host whose listener `orders` consumes from `connection`.
function common.start_host(connection, activation, more)
  return Host.start({
    listeners = { orders = common.listener(activation, more) },
    config = { connections = { outside = connection } },
  })
end

return common
