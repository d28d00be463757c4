-- How commands reach a running host.
local client = require("moonbean.native.client")
local config = require("moonbean.host.config")
local failure = require("moonbean.common.failure")
local fetch = require("moonbean.native.fetch")
local json = require("moonbean.json")
local process = require("moonbean.native.process")
local rules = require("moonbean.common.rules")
local tables = require("moonbean.common.tables")
local terminal = require("moonbean.cli.terminal")

local remote = {}

local must = failure.must

-- A reload, a backup or a purge takes as long as it takes. Other calls should be quick.
local QUICK_MS, PATIENT_MS = 30 * 1000, 24 * 3600 * 1000
local QUICK = { ["/healthz"] = true, ["/readyz"] = true, ["/api/info"] = true, ["/api/status"] = true }

--- A client command's own options, and then those that they all have.
---@param own moonbean.Option[]?
---@return moonbean.Option[]
function remote.options(own)
  return tables.joined(own or {}, {
    { name = "json", help = "print JSON, for scripts" },
    { name = "url", value = "URL", rule = rules.text, variable = "MOONBEAN_URL",
      help = "the host's address (http://127.0.0.1:7480)" },
    { name = "ca", value = "FILE", help = "the authority of the host's certificate", variable = "MOONBEAN_CA" },
  }, config.options("token-file", "conf"))
end

---@class moonbean.Remote
---@field url string
---@field token string?
---@field ca string?
---@field json boolean?
---@field body_limit number the host's if it has said, else the configuration's
local Remote = {}
Remote.__index = Remote

local function split(url)
  local scheme, host, rest = url:match("^([%a+]+://)(%b[])(.*)$")
  if not scheme then scheme, host, rest = url:match("^([%a+]+://)([^:/]*)(.*)$") end
  return scheme, host, rest
end

-- What a host listens on is not always an address to connect to.
local EVERYWHERE = { [""] = "127.0.0.1", ["*"] = "127.0.0.1", ["0.0.0.0"] = "127.0.0.1", ["[::]"] = "[::1]" }

--- Finds the host: by --url, or else where the same variables and file would make one listen.
---@param options table<string, any>
---@return moonbean.Remote
function remote.open(options)
  local url = config.given(options, "url") or config.given(options, "http")
  local settings, problem = failure.catch(config.require, options, { "http", "tokenFile", "limits" })
  -- A file that is being edited must not fail a health check that does not need it.
  settings = must(settings or url and not options.conf and config.validate({}) or nil, problem)
  url = url or settings.http
  if not url or url:lower() == "off" then failure.raise("the host's HTTP port is off; give its address with --url") end
  local scheme, host, rest = split(url:find("://") and url or "http://" .. url)
  if url:find("@") then failure.usage("a token belongs in MOONBEAN_TOKEN, not in the URL") end
  if not scheme then failure.usage("%s is not a URL", url) end
  local token_file = config.given(options, "token-file") or settings.tokenFile
  local token = options["token-file"] and config.read_token(token_file) or config.token(token_file)
  -- The host bounds its replies, and a page of large messages is larger than one message may be.
  process.set_limits({ body = 2 ^ 32 - 1, batch = 2 ^ 32 - 1, headers = 2 ^ 25 })
  return setmetatable({
    url = scheme:lower() .. (scheme ~= "ipc://" and EVERYWHERE[host] or host) .. rest:gsub("/+$", ""),
    token = token,
    ca = config.given(options, "ca"),
    json = options.json,
    body_limit = settings.limits.body,
  }, Remote)
end

--- One HTTP exchange, with a reply of any status.
---@param path string
---@param arguments table? makes it a POST
---@return integer status
---@return string body
function Remote:request(path, arguments)
  if not self.url:find("^https?://") then failure.usage("expected the host's HTTP address, got %s", self.url) end
  for name, value in tables.sorted(arguments or {}) do
    if not pcall(json.encode, value) then failure.usage("%s: is not UTF-8", name) end
  end
  local status, body = fetch.request({
    url = self.url .. path,
    json = arguments and json.encode(arguments),
    authorization = self.token and "Bearer " .. self.token,
    ca = self.ca,
    timeoutMs = QUICK[path] and QUICK_MS or PATIENT_MS,
  })
  return (must(status, ("no answer from a host at %s: %s"):format(self.url, body))), body
end

--- Calls a route of the management API. Raises a failure if the host refuses.
---@param route string
---@param arguments table?
---@return table
function Remote:call(route, arguments)
  local status, body = self:request("/api/" .. route, arguments)
  local reply = json.decode(body)
  if type(reply) ~= "table" or (status ~= 200 and not reply.error) then
    failure.raise("%s answered %d, and does not seem to be a Moonbean host", self.url, status)
  elseif status ~= 200 then
    failure.raise("%s%s", reply.error, status == 401 and not self.token and " (set MOONBEAN_TOKEN)" or "")
  end
  return reply
end

--- Prints a reply: as JSON if that was asked for, and otherwise as a line or through a function.
---@param reply table
---@param how string|fun(reply: table)
---@param ... string|number
function Remote:show(reply, how, ...)
  if self.json then return terminal.json(reply) end
  if type(how) == "function" then return how(reply) end
  terminal.print(how, ...)
end

-- The other ports are on the machine that answers HTTP, under the name that it was reached by.
local function discover(self, way)
  if not self.url:find("^https?://") then return self.url end
  local info = self:call("info")
  local bound = info.urls[way]
  if not bound then failure.raise("this command needs the host's %s port, which is off", way:upper()) end
  self.body_limit = info.limits.body
  local scheme, host, rest = split(bound)
  local _, reached = split(self.url)
  local here = reached == "localhost" or reached == "[::1]" or reached:find("^127%.")
  local same = EVERYWHERE[host] or host == select(2, split(info.urls.http))
    or (reached == "localhost" and host == "127.0.0.1")
  if scheme == "ipc://" or (here and not same) then return bound end
  return scheme .. reached .. rest
end

---@return moonbean.Sender
function Remote:sender()
  return (must(client.sender({ url = discover(self, "nng"), token = self.token, ca = self.ca })))
end

---@return moonbean.Session
function Remote:session()
  return (must(client.session({ url = discover(self, "stomp"), token = self.token, ca = self.ca })))
end

return remote
