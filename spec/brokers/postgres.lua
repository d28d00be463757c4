-- PostgreSQL as a broker, for the adapter contract. See common.lua.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local json = require("dkjson")

local Broker = {}
Broker.__index = Broker

function Broker.new()
  return setmetatable({ server = Postgres.new() }, Broker)
end

function Broker:start()
  self.server:start()
  if not self.db then
    self.db = self.server:database():install()
    self.connection = self.db.connection
  end
  return self
end

function Broker:stop()
  self.server:kill()
end

-- A queue exists once something is sent to it.
function Broker.create() end

function Broker:publish(name, messages)
  local list = {}
  for index, message in ipairs(messages) do
    list[index] = { body = message[1], headers = message[2] }
  end
  self.db:query("SELECT moonbean.send($1, m ->> 'body', m -> 'headers') FROM jsonb_array_elements($2) m",
    name, json.encode(list))
end

-- Only a host can read what a host has sent. The dedup id of a send is by default its id.
local READER = [[return {
  activationConfig = { connectionFactoryLookup = "outside", destinationLookup = %q, maxSession = 1 },
  migrations = { seen = "CREATE TABLE seen (body, headers)" },
  onMessage = function(message, ctx)
    local headers = { ["correlation-id"] = message.correlationId, ["dedup-id"] = message.id }
    for name, value in pairs(message.properties) do
      headers[name] = value
    end
    ctx.db:exec("INSERT INTO seen VALUES (?, ?)", message.body, require("moonbean.json").encode(headers))
  end,
}]]

function Broker:read(name, count)
  local host = Host.start({ listeners = { reader = READER:format(name) },
    config = { connections = { outside = self.connection } } })
  host:eventually(function() return host:value("SELECT count(*) FROM seen") >= count end, 90)
  local messages = host:query("SELECT body, headers FROM seen ORDER BY rowid")
  for _, message in ipairs(messages) do
    message.headers = json.decode(message.headers)
  end
  return messages
end

Broker.contracts = { { name = "postgres", new = Broker.new, keeps_nul = true } }

return Broker
