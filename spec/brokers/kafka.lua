-- librdkafka's mock cluster, reached with kcat. See common.lua.
local Host = require("spec.support.host")
local common = require("spec.brokers.common")
local json = require("dkjson")
local system = require("spec.support.system")

local Kafka = {}
Kafka.__index = Kafka

local MOCK = Host.executable:match("^(.*)/") .. "/spec/brokers/mock-kafka"

-- The mock has no TLS, and tells clients its own address. So it gets a network of its own, and a
-- relay that ends TLS takes that address out here.
local BEHIND_A_SOCKET = [["$1" | { read -r address; echo "$address"; socat UNIX-LISTEN:kafka,fork "TCP:$address"; }]]

function Kafka.new(tls)
  local directory = system.temporary_directory()
  local process = system.spawn(tls and common.isolated(BEHIND_A_SOCKET, MOCK) or { MOCK }, { cwd = directory })
  local address = system.eventually(function() return process:stdout():match("^(%S+)\n") end)
  if tls then common.relay(tonumber(address:match("%d+$")), "UNIX-CONNECT:" .. directory .. "/kafka", tls) end
  local connection = { adapter = "kafka", url = address, lease = "4s" }
  return setmetatable({ process = process, address = address, connection = connection }, Kafka)
end

function Kafka:command(signal, reply)
  local before = #self.process:stdout()
  self.process:signal(signal)
  system.eventually(function() return self.process:stdout():sub(before + 1) == reply .. "\n" end)
  return self
end

function Kafka:start()
  return self:command("USR2", "up")
end

function Kafka:stop()
  self:command("USR1", "down")
end

function Kafka:create(name)
  common.run({ "kcat", "-b", self.address, "-L", "-t", name })
end

function Kafka:publish(name, messages, partition)
  local index = 1
  while messages[index] do
    -- kcat gives one set of headers to all that it sends.
    local argv, bodies = { "kcat", "-b", self.address, "-P", "-t", name, "-p", tostring(partition or 0) }, {}
    local headers = messages[index][2]
    for header, value in pairs(headers or {}) do
      table.move({ "-H", header .. "=" .. value }, 1, 2, #argv + 1, argv)
    end
    repeat
      bodies[#bodies + 1], index = messages[index][1], index + 1
    until not messages[index] or messages[index][2] ~= headers
    common.run(argv, table.concat(bodies, "\n") .. "\n")
  end
end

function Kafka:first_offset(name, partition)
  local answer = common.run({ "kcat", "-b", self.address, "-Q", "-t", ("%s:%d:-2"):format(name, partition) })
  return tonumber(answer:match("offset (%d+)"))
end

function Kafka:read(name, count)
  local messages = {}
  local lines = common.run({ "kcat", "-b", self.address, "-C", "-t", name, "-J", "-c", tostring(count) })
  for line in lines:gmatch("[^\n]+") do
    local record, headers = json.decode(line), {}
    for index = 1, #record.headers, 2 do
      headers[record.headers[index]] = record.headers[index + 1]
    end
    messages[#messages + 1] = { body = record.payload, headers = headers, key = record.key }
  end
  return messages
end

Kafka.contracts = { { name = "kafka", new = Kafka.new, passes_headers = true } }

return Kafka
