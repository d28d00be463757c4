-- A moonbean.Sender for a queue or topic in PostgreSQL, which it reaches through the host's API.
local crypto = require("moonbean.crypto")
local failure = require("moonbean.common.failure")
local json = require("moonbean.json")
local tables = require("moonbean.common.tables")

-- A request holds up to 4 MiB, and base64 makes a body a third longer.
local BATCH_BYTES, BODY_BYTES = 1024 * 1024, 3 * 1000 * 1000

local Sender = {}
Sender.__index = Sender

function Sender:headers(headers)
  self.destination, self.current = headers.destination, tables.merged(headers)
  self.current.destination = nil
  local sound, text = pcall(json.encode, self.current)
  if not sound then failure.usage("a header for PostgreSQL must be UTF-8") end
  self.header_bytes = #text + 40
end

function Sender:flush()
  local batch = self.batch
  self.batch, self.bytes = json.array(), 0
  if not batch[1] then return true end
  return failure.catch(function()
    self.host:call("send", { connection = self.connection, destination = self.destination, messages = batch })
    self.count = self.count + #batch
    return true
  end)
end

function Sender:send(body)
  if #body > BODY_BYTES then
    return nil, ("the body of %d bytes is larger than the limit of %d with --connection"):format(#body, BODY_BYTES)
  end
  local size = #body + self.header_bytes
  if self.bytes + size > BATCH_BYTES then
    local flushed, problem = self:flush()
    if not flushed then return nil, problem end
  end
  self.batch[#self.batch + 1] = { bodyBase64 = crypto.base64(body), headers = next(self.current) and self.current }
  self.bytes = self.bytes + size
  return true
end

function Sender:confirmed()
  return self.count
end

function Sender.close() end

---@param host moonbean.Remote
---@param connection string
---@return moonbean.Sender
return function(host, connection)
  return setmetatable({ host = host, connection = connection, batch = json.array(), bytes = 0, count = 0 }, Sender)
end
