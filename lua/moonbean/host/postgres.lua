-- The connections with `adapter = "postgres"`, as the configuration and listeners name them.
local native = require("moonbean.native.postgres")
local rules = require("moonbean.common.rules")
local spelling = require("moonbean.common.spelling")
local tables = require("moonbean.common.tables")

local postgres = {}

---@type table<string, boolean>
local configured = {}

--- The rule for a URL. It may hold a password, so no error quotes it.
function postgres.url(value, key)
  local text = type(value) == "string" and value:match("^%s*(.-)%s*$") or ""
  local scheme, rest = text:match("^(%a+)://(%C*)$")
  if not scheme or not (scheme:lower() == "postgres" or scheme:lower() == "postgresql") then
    rules.refuse(key, "expected a URL such as postgresql://app@localhost/shop")
  end
  -- libpq would take a part of the password for the host, and name it in its errors.
  if rest:find("^[^?]*[@/][^?]*@") then
    rules.refuse(key, "has an @ or / in its user or password: write %%40 or %%2F, or use the key password")
  end
  local url = "postgresql://" .. rest
  rules.checked(key, native.check_url(url))
  return url
end

---@param connections table<string, table>
---@return string[] in order
function postgres.names(connections)
  local names = {}
  for name, connection in tables.sorted(connections) do
    if connection.adapter == "postgres" then names[#names + 1] = name end
  end
  return names
end

--- Raises a failure unless the listener's dataSourceLookup, if it has one, is such a connection.
---@param connections table<string, table>
---@param activation moonbean.Activation
function postgres.check(connections, activation)
  local name, key = activation.dataSourceLookup, "activationConfig.dataSourceLookup"
  if not name then return end
  if not connections[name] then
    rules.refuse(key, "the configuration has no connection %s%s", name,
      spelling.hint(name, postgres.names(connections)))
  elseif connections[name].adapter ~= "postgres" then
    rules.refuse(key, "%s is a %s connection, and a data source must be a postgres one", name,
      connections[name].adapter)
  end
end

---@param connection table
---@return moonbean.PostgresSettings
function postgres.settings(connection)
  return tables.merged(connection.tls or {}, {
    url = connection.url,
    user = connection.user,
    password = connection.password,
    tls = connection.tls ~= nil,
    poolSize = connection.poolSize,
  })
end

--- A migration's text as it is recorded: without what an editor may change in saving it.
---@param text string
---@return string
function postgres.essence(text)
  return text:gsub("^\239\187\191", ""):gsub("\r\n", "\n"):match("^%s*(.*%S)") or ""
end

--- Starts to make the server ready for a listener, or with none only for the host.
---@param name string
---@param deployment moonbean.Deployment?
---@return moonbean.Preparation
function postgres.prepare(name, deployment)
  local words = {}
  for key, text in tables.sorted(deployment and deployment.migrations or {}) do
    words[#words + 1], words[#words + 2] = key, postgres.essence(text)
  end
  return native.prepare(name, deployment and deployment.timeoutMs or 0, unpack(words))
end

--- Makes the process's servers those of the configuration.
---@param connections table<string, table>
function postgres.apply(connections)
  local gone = configured
  configured = {}
  for _, name in ipairs(postgres.names(connections)) do
    native.configure(name, postgres.settings(connections[name]))
    configured[name], gone[name] = true, nil
  end
  for name in pairs(gone) do
    native.configure(name, nil)
  end
end

return postgres
