local config = require("moonbean.host.config")
local database = require("moonbean.native.database")
local failure = require("moonbean.common.failure")
local json = require("moonbean.json")
local listener = require("moonbean.host.listener")
local net = require("moonbean.native.net")
local native_postgres = require("moonbean.native.postgres")
local planner = require("moonbean.host.deploy.plan")
local pool = require("moonbean.native.pool")
local postgres = require("moonbean.host.postgres")
local process = require("moonbean.native.process")
local sources = require("moonbean.host.sources")
local tables = require("moonbean.common.tables")
local terminal = require("moonbean.cli.terminal")
local throwaway = require("moonbean.testing.throwaway")

local must = failure.must

-- What the real database has applied, if it can be read: a check may run where that is out of reach.
local function applied_migrations(name, connection)
  local texts = {}
  native_postgres.configure(name, postgres.settings(connection))
  for _, row in ipairs(native_postgres.execute(name, "SELECT name, text FROM moonbean.migrations") or {}) do
    texts[row[1]] = row[2]
  end
  return texts
end

local function changed_migration(deployment, applied)
  for key, text in tables.sorted(deployment.migrations) do
    if applied[key] and applied[key] ~= postgres.essence(text) then
      return ("migration %s has changed since it was applied: restore its text and add a new migration"):format(key)
    end
  end
  return nil
end

-- Fills in `problems` by the listeners' positions, and returns what went wrong with the server itself.
local function check_data_source(name, connection, listeners, problems)
  local scratch, trouble = failure.catch(throwaway.open, name, connection)
  if not scratch then return trouble end
  for index, each in ipairs(listeners) do
    if each.deployment.dataSource == name then problems[index] = scratch:migrate(each.deployment) end
  end
  trouble = scratch:close()
  local applied = applied_migrations(name, connection)
  for index, each in ipairs(listeners) do
    if each.deployment.dataSource == name then
      problems[index] = changed_migration(each.deployment, applied) or problems[index]
    end
  end
  return trouble
end

-- Returns the problems by the listeners' positions, and those of data sources by their names.
local function check_migrations(settings, listeners)
  local migrations, used, troubles = {}, {}, {}
  for index, each in ipairs(listeners) do
    local name = each.deployment.dataSource
    migrations[index] = name and {} or each.deployment.migrations
    if name then used[name] = settings.connections[name] end
  end
  local problems = must(database.check_migrations(migrations, settings.db))
  -- The report says it once.
  process.configure_log("off", false)
  for name, connection in tables.sorted(used) do
    troubles[name] = check_data_source(name, connection, listeners, problems)
  end
  return problems, troubles
end

local function check_listeners(settings, report)
  local found = must(sources.scan(settings.listenersDirectory))
  local plan = planner.make(found, settings, { database = settings.db, running = {} })
  local loaded, failed = plan.changed, plan.failed
  local function record(name, path, problem, each)
    failed[name] = problem and path or failed[name]
    table.insert(report.listeners, {
      name = name, file = path, result = problem and "failed" or "ok", error = problem,
      warnings = each and each.warnings[1] and each.warnings, formerly = each and each.formerly,
    })
  end
  for _, each in ipairs(plan.failures) do
    record(each.name, each.file, each.error)
  end
  for _, each in ipairs(loaded) do
    pool.discard(each.loaded)
  end
  local problems, troubles = check_migrations(settings, loaded)
  for _, trouble in tables.sorted(troubles) do
    table.insert(report.errors, trouble)
  end
  for index, each in ipairs(loaded) do
    local problem = problems[index] and listener.blame(each, problems[index])
    record(each.name, each.script.path, problem, each)
    local unchecked = troubles[each.deployment.dataSource] and not problem
    if unchecked then report.listeners[#report.listeners].result = "unchecked" end
  end
  table.sort(report.listeners, function(a, b) return a.file < b.file end)
  report.warnings = json.array(tables.joined(found.warnings, listener.review(loaded, settings, failed),
    plan.known:warnings(loaded, failed)))
  if not found.scripts[1] then table.insert(report.warnings, settings.listenersDirectory .. " holds no listener") end
  return not next(failed) and not next(troubles)
end

local function check(options, report)
  local settings = config.require(options)
  config.apply(settings)
  for _, key in ipairs({ "nng", "stomp", "http", "webhookUrl" }) do
    local url = settings[key] or ""
    if not settings.tls and (url:find("^tls") or url:find("^https")) then
      failure.raise("%s: %s needs tls = { certificate = ..., key = ... } in the configuration", key, url)
    end
  end
  must(net.configure({ users = settings.users, tls = settings.tls }))
  return check_listeners(settings, report)
end

---@type moonbean.Command
return {
  summary = "Check the configuration, scripts, selectors and migrations.",
  description = [[
Each script's top level runs, but no handler does. Migrations are tried on an empty copy of the
database's tables, or on a throwaway PostgreSQL database, so it is safe to check beside a running host.
A script that the host would refuse, as it may be a renamed listener, fails here too.]],
  options = tables.joined(
    config.options("conf", "listeners", "db"),
    { { name = "json", help = "print JSON, for scripts" } }
  ),
  run = function(options)
    local report = { listeners = json.array(), errors = json.array(), warnings = json.array() }
    local ok, problem = failure.catch(check, options, report)
    report.ok, report.errors[#report.errors + 1] = ok or false, problem
    if options.json then terminal.json(report) else terminal.listeners(report) end
    return ok and 0 or 1
  end,
}
