-- Debian 12's or 13's nats-server with JetStream, on loopback, and just enough of a client. See common.lua.
local common = require("spec.brokers.common")
local json = require("dkjson")
local socket = require("socket")
local system = require("spec.support.system")

local Nats = {}
Nats.__index = Nats

--- `settings` are more lines of the server's configuration. It is 2.9, or 2.10 with `current`.
function Nats.new(settings, current)
  local self = setmetatable({ port = system.free_port(), directory = system.temporary_directory() }, Nats)
  self.url = "nats://127.0.0.1:" .. self.port
  self.connection = { adapter = "nats", url = self.url, lease = "3s" }
  self.spawn = common.keeper()
  local prefix = current and common.run({ "scripts/trixie-prefix", "nats-server" }):match("[^\n]+") or ""
  self.program = prefix .. "/usr/sbin/nats-server"
  system.write(self.directory .. "/nats.conf",
    ('listen: "127.0.0.1:%d"\njetstream { store_dir: "%s" }\n%s\n'):format(self.port, self.directory, settings or ""))
  return self
end

function Nats:start()
  self.process = self.spawn({ self.program, "-c", "nats.conf" }, { cwd = self.directory })
  common.await_port(self.port, self.process)
  return self
end

function Nats:stop()
  self.process:kill()
end

local function receive(connection)
  while true do
    local line = assert(connection:receive("*l"))
    assert(not line:find("^%-ERR"), line)
    if line == "PING" then connection:send("PONG\r\n") end
    local header_size, size = line:match("^HMSG .* (%d+) (%d+)$")
    size = size or line:match("^MSG .* (%d+)$")
    if size then
      local text, headers = assert(connection:receive(size + 2)):sub(1, -3), {}
      for name, value in text:sub(1, header_size or 0):gmatch("\n([^:\r]+): ?([^\r]*)") do
        headers[name] = value
      end
      return { body = text:sub((header_size or 0) + 1), headers = headers }
    end
  end
end

--- Publishes `{ body, headers }` entries, and returns `count` replies.
function Nats:exchange(subject, messages, count, inbox)
  local connection = assert(socket.connect("127.0.0.1", self.port))
  connection:settimeout(5)
  inbox = inbox or "_INBOX." .. math.floor(system.now() * 1e6)
  local parts = { 'CONNECT {"verbose":false,"headers":true,"no_responders":true}\r\nSUB ' .. inbox .. " 1\r\n" }
  for _, message in ipairs(messages) do
    local head = "NATS/1.0\r\n"
    for name, value in pairs(message[2] or {}) do
      head = ("%s%s: %s\r\n"):format(head, name, value)
    end
    parts[#parts + 1] = ("HPUB %s %s %d %d\r\n"):format(subject, inbox, #head + 2, #head + 2 + #message[1])
      .. head .. "\r\n" .. message[1] .. "\r\n"
  end
  assert(connection:send(table.concat(parts)))
  local replies = {}
  for index = 1, count do
    replies[index] = receive(connection)
  end
  connection:close()
  return replies
end

local function checked(reply)
  local decoded = assert(json.decode(reply.body), "JetStream is unavailable")
  assert(not decoded.error, reply.body)
  return decoded
end

function Nats:api(path, request)
  return checked(self:exchange("$JS.API." .. path, { { request and json.encode(request) or "" } }, 1)[1])
end

--- A stream for the subject `name` and, by default, those below it.
function Nats:create(name, settings)
  settings = settings or {}
  settings.name, settings.subjects = name, settings.subjects or { name, name .. ".>" }
  system.eventually(function() return self:api("STREAM.CREATE." .. name, settings) end, 90)
end

function Nats:publish(subject, messages)
  for _, reply in ipairs(self:exchange(subject, messages, #messages)) do
    checked(reply)
  end
end

function Nats:read(name, count)
  system.eventually(function() return self:api("STREAM.INFO." .. name).state.messages >= count end, 90)
  local consumer = self:api("CONSUMER.CREATE." .. name, { stream_name = name, config = { ack_policy = "none" } })
  return self:exchange(("$JS.API.CONSUMER.MSG.NEXT.%s.%s"):format(name, consumer.name), { { tostring(count) } }, count)
end

Nats.contracts = {
  { name = "nats", new = Nats.new, passes_headers = true },
  { name = "nats210", new = function() return Nats.new(nil, true) end, passes_headers = true },
}

return Nats
