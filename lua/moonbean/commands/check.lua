local config = require("moonbean.host.config")
local database = require("moonbean.native.database")
local failure = require("moonbean.common.failure")
local json = require("moonbean.json")
local listener = require("moonbean.host.listener")
local net = require("moonbean.native.net")
local planner = require("moonbean.host.deploy.plan")
local pool = require("moonbean.native.pool")
local sources = require("moonbean.host.sources")
local tables = require("moonbean.common.tables")
local terminal = require("moonbean.cli.terminal")

local must = failure.must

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
  local migrations = {}
  for index, each in ipairs(loaded) do
    pool.discard(each.loaded)
    migrations[index] = each.deployment.migrations
  end
  local problems = must(database.check_migrations(migrations, settings.db))
  for index, each in ipairs(loaded) do
    local problem = problems[index] and listener.blame(each, problems[index])
    record(each.name, each.script.path, problem, each)
  end
  table.sort(report.listeners, function(a, b) return a.file < b.file end)
  report.warnings = json.array(tables.joined(found.warnings, listener.review(loaded, settings, failed),
    plan.known:warnings(loaded, failed)))
  if not found.scripts[1] then table.insert(report.warnings, settings.listenersDirectory .. " holds no listener") end
  return next(failed) == nil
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
database's tables, so it is safe to check beside a running host. A script that the host would refuse,
as it may be a renamed listener, fails here too.]],
  options = tables.joined(
    config.options("conf", "listeners", "db"),
    { { name = "json", help = "print JSON, for scripts" } }
  ),
  run = function(options)
    local report = { listeners = json.array(), errors = json.array(), warnings = json.array() }
    local ok, problem = failure.catch(check, options, report)
    report.ok, report.errors[1] = ok or false, problem
    if options.json then terminal.json(report) else terminal.listeners(report) end
    return ok and 0 or 1
  end,
}
