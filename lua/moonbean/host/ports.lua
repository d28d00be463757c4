-- The ways in, and who may use them.
local config = require("moonbean.host.config")
local failure = require("moonbean.common.failure")
local files = require("moonbean.native.files")
local http = require("moonbean.native.http")
local net = require("moonbean.native.net")
local process = require("moonbean.native.process")
local tables = require("moonbean.common.tables")

local ports = {}

local must = failure.must

local function generate_token(path)
  local crypto = require("moonbean.crypto")
  local token = crypto.hex(crypto.random(32))
  local ok, problem = files.write_secret(path, token .. "\n")
  if not ok then failure.raise("cannot write the token file %s", problem) end
  process.log("info", "generated an admin token", "file", path)
  return token
end

--- Puts the users and the certificate into force. It raises a failure, and changes nothing, if they
--- cannot be used.
---@param settings moonbean.Config
---@param generate boolean? make the token file, if one is named and there are no other credentials
function ports.secure(settings, generate)
  local token = config.token(settings.tokenFile)
  if not token and settings.tokenFile and not settings.users[1] then
    if not generate then failure.raise("the token file %s does not exist", settings.tokenFile) end
    token = generate_token(settings.tokenFile)
  end
  local admin = token and { name = "MOONBEAN_TOKEN", token = token, role = "admin" }
  must(net.configure({ users = tables.joined(settings.users, { admin }), tls = settings.tls }))
end

---@class moonbean.Ports
---@field broker moonbean.Broker
---@field urls table<string, string> as bound
---@field servers moonbean.Server[]
local Ports = {}
Ports.__index = Ports

---@param broker moonbean.Broker
---@return moonbean.Ports
function ports.new(broker)
  return setmetatable({ broker = broker, urls = {}, servers = {} }, Ports)
end

local function options_of(self, url, settings, more)
  local limits = settings.limits
  return tables.merged(more, {
    url = url,
    broker = self.broker,
    maxConnections = limits.connections,
    stallTimeoutMs = limits.stallTimeout,
  })
end

--- Like the next two, this raises a failure if it cannot listen.
---@param settings moonbean.Config
---@param pool moonbean.Pool
function Ports:open_http(settings, pool)
  if not settings.http then return end
  self.urls.http = must(http.listen(options_of(self, settings.http, settings, { pool = pool })))
end

---@param settings moonbean.Config
function Ports:open_messaging(settings)
  for _, protocol in ipairs({ "stomp", "nng" }) do
    if settings[protocol] then
      local options = options_of(self, settings[protocol], settings, { protocol = protocol })
      self.servers[#self.servers + 1], self.urls[protocol] = must(net.open(self.broker, options))
    end
  end
end

--- Replaces the routes. The port opens with the first of them.
---@param settings moonbean.Config
function Ports:route_webhooks(settings)
  http.set_webhooks(settings.webhooks)
  if next(settings.webhooks) and settings.webhookUrl and not self.urls.webhooks then
    self.urls.webhooks = must(http.listen_webhooks(options_of(self, settings.webhookUrl, settings)))
  end
end

--- Takes no more messages. Those already taken are still confirmed.
function Ports:stop()
  http.quiesce()
  for _, server in ipairs(self.servers) do
    net.stop(server)
  end
end

function Ports:close()
  http.close()
  for _, server in ipairs(self.servers) do
    net.close(server)
  end
end

return ports
