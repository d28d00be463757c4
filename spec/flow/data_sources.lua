-- Runs the same cases on each data source.
--
--   data_sources.each(function(source)
--     it("...", function()
--       local host = source.start({ name = listeners.probe({ ... }) })
--       host.data:value("SELECT ...") -- in the listeners' database
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local busted = require("busted")

local data_sources = {}

local function start(server, scripts, options)
  options = options or {}
  local config, db = options.config or {}, server and server:database()
  if db then
    config.connections, config.listeners = config.connections or {}, config.listeners or {}
    config.connections.shop = db.connection
    for name in pairs(scripts) do
      config.listeners[name] = { activationConfig = { dataSourceLookup = "shop" } }
    end
  end
  options.listeners, options.config = scripts, config
  local host = Host.start(options)
  host.data = db or host
  return host
end

function data_sources.each(cases)
  busted.describe("on SQLite", function()
    cases({ start = function(...) return start(nil, ...) end })
  end)
  busted.describe("on PostgreSQL", function()
    local server
    busted.setup(function() server = Postgres.start() end)
    cases({ postgres = true, start = function(...) return start(server, ...) end })
  end)
end

return data_sources
