-- Empty PostgreSQL databases for `moonbean check` and specs. While one is open, this process's server
-- of that name leads to it, and so nothing that runs here can reach the real database.
local crypto = require("moonbean.crypto")
local failure = require("moonbean.common.failure")
local native = require("moonbean.native.postgres")
local postgres = require("moonbean.host.postgres")
local tables = require("moonbean.common.tables")

local throwaway = {}

local ADVICE = {
  denied = "grant the account CREATEDB, or give the connection a testUrl",
  unavailable = "a pooler cannot reach a new database, so give the connection a testUrl that goes to a server",
}

-- Those of a run that was killed. One that is in use has sessions, from just after it is made.
local LEFT_BEHIND = [[
  SELECT datname FROM pg_database AS d
  WHERE substring(datname FROM '^moonbean_test_([0-9]{1,12})_[0-9a-f]{12}$')::bigint < extract(epoch FROM now()) - 60
    AND datdba = (SELECT oid FROM pg_roles WHERE rolname = current_user)
    AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE datid = d.oid)]]

---@class moonbean.Throwaway
---@field name string the connection's
---@field database string
---@field package settings moonbean.PostgresSettings of the database from which it was made
local Throwaway = {}
Throwaway.__index = Throwaway

local function settings_of(connection)
  local settings = postgres.settings(connection)
  if not connection.testUrl then return settings end
  -- That is another server, with accounts and certificates of its own.
  return { url = connection.testUrl, poolSize = settings.poolSize }
end

local function must(name, advice, value, problem, code)
  if value then return value end
  failure.raise("cannot make a throwaway database for the connection %s: %s%s", name, problem,
    advice == code and "; " .. ADVICE[code] or "")
end

--- Raises a failure that says what is missing.
---@param name string
---@param connection table
---@return moonbean.Throwaway
function throwaway.open(name, connection)
  local self = setmetatable({ name = name, settings = settings_of(connection) }, Throwaway)
  native.configure(name, self.settings)
  for _, row in ipairs(must(name, nil, native.execute(name, LEFT_BEHIND))) do
    native.execute(name, "DROP DATABASE " .. row[1])
  end
  local now = must(name, nil, native.execute(name, "SELECT floor(extract(epoch FROM now()))::text"))[1][1]
  self.database = ("moonbean_test_%s_%s"):format(now, crypto.hex(crypto.random(6)))
  local template = (connection.testTemplate or "template1"):gsub('"', '""')
  must(name, "denied", native.execute(name, ('CREATE DATABASE %s TEMPLATE "%s"'):format(self.database, template)))
  native.configure(name, tables.merged(self.settings, { database = self.database }))
  -- A pooler may lead any name to the real database.
  local rows, problem = native.execute(name, "SELECT current_database()")
  if rows and rows[1][1] == self.database then return self end
  self:close()
  return must(name, "unavailable", nil, problem or ("it leads to " .. assert(rows)[1][1]), "unavailable")
end

--- Applies a listener's migrations, and waits for that.
---@param deployment moonbean.Deployment
---@return string? problem
function Throwaway:migrate(deployment)
  local job, ok, problem = postgres.prepare(self.name, deployment), nil, nil
  while ok == nil do
    ok, problem = native.outcome(job, true)
  end
  native.drop(job)
  return problem and problem:find("does not exist")
    and problem .. "; if another program makes it, see testTemplate" or problem
end

--- Drops the database.
---@return string? problem
function Throwaway:close()
  native.configure(self.name, self.settings)
  local _, problem = native.execute(self.name, ("DROP DATABASE %s WITH (FORCE)"):format(self.database))
  native.configure(self.name, nil)
  return problem and ("cannot drop the throwaway database %s: %s"):format(self.database, problem)
end

return throwaway
