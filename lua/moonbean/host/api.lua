-- Answers the HTTP requests that are not sends or health checks. It runs on the API's own threads.
local arguments = require("moonbean.host.api.arguments")
local control = require("moonbean.native.control")
local database = require("moonbean.native.database")
local dead_letters = require("moonbean.host.api.dead_letters")
local deletion = require("moonbean.host.api.deletion")
local embedded = require("moonbean.native.embedded")
local http = require("moonbean.native.http")
local json = require("moonbean.json")
local metrics = require("moonbean.host.metrics")
local queues = require("moonbean.host.api.queues")
local reply = require("moonbean.host.api.reply")
local shared = require("moonbean.host.api.shared")
local status = require("moonbean.host.api.status")

local api = {}

---@class moonbean.Route
---@field run fun(request: moonbean.ApiRequest, args: table): table? nothing, if it has written its answer
---@field takes string[]? the names of its arguments
---@field needs string? the one that is required
---@field reads boolean? it changes nothing, so GET is allowed

---@param request moonbean.ApiRequest
---@param order moonbean.ControlRequest
---@return moonbean.ControlReply
local function command(request, order)
  reply.check(request.allows("administer"))
  local answer = control.call(order)
  if answer.error then reply.refuse(answer.code or "invalid", "%s", answer.error) end
  return answer
end

---@param action "pause"|"resume"
---@return moonbean.Route
local function switch(action)
  local function run(request, args)
    command(request, { action = action, listener = args.listener })
    return { listener = args.listener, paused = action == "pause" }
  end
  return { run = run, takes = { "listener" }, needs = "listener" }
end

local function forget(request, args)
  return command(request, { action = "forget", listener = args.listener }).forgotten
end

local function restart(request, args)
  command(request, { action = "restart", listener = args.listener })
  return { listener = args.listener }
end

local function reload(request)
  local answer = command(request, { action = "reload" })
  local listeners, errors = reply.list(answer.listeners), reply.list(answer.errors)
  local ok = #errors == 0
  for _, listener in ipairs(listeners) do
    ok = ok and listener.result ~= "failed"
    listener.warnings = reply.list(listener.warnings)
  end
  return { ok = ok, listeners = listeners, errors = errors, warnings = reply.list(answer.warnings) }
end

local function backup(request, args)
  reply.check(request.allows("administer"))
  if not args.path:find("^/") then
    reply.refuse("invalid", "path: expected an absolute path on the host, got '%s'", args.path)
  end
  return { path = args.path, bytes = reply.check(database.backup(request.broker, args.path)) }
end

local function compact(request)
  reply.check(request.allows("administer"))
  return reply.check(database.compact(request.broker))
end

local function info()
  local snapshot = control.snapshot()
  return { version = snapshot.version, urls = snapshot.urls, limits = { body = http.body_limit() } }
end

local function report(request)
  reply.check(request.allows("administer"))
  status.write(request)
end

local SELECTION = { "queue", "selector", "ids", "all", "limit", "dryRun", "connection", "local" }

---@type table<string, moonbean.Route>
local ROUTES = {
  ["/api/info"] = { run = info, reads = true },
  ["/api/status"] = { run = report, reads = true },
  ["/api/browse"] = {
    run = queues.browse,
    takes = { "destination", "selector", "ids", "limit", "bodyLimit", "cursor", "connection", "local" },
    needs = "destination",
    reads = true,
  },
  ["/api/purge"] = {
    run = queues.purge,
    takes = { "destination", "selector", "ids", "limit", "dryRun", "connection", "local" },
    needs = "destination",
  },
  ["/api/send"] = { run = shared.send, takes = { "destination", "connection", "messages" }, needs = "destination" },
  ["/api/retry-now"] = { run = queues.retry_now, takes = { "destination" }, needs = "destination" },
  ["/api/dlq/list"] = {
    run = dead_letters.list,
    takes = { "queue", "selector", "ids", "limit", "connection", "local" },
    reads = true,
  },
  ["/api/dlq/show"] = {
    run = dead_letters.show,
    takes = { "queue", "selector", "ids", "limit", "bodyLimit", "cursor", "connection", "local" },
    reads = true,
  },
  ["/api/dlq/retry"] = { run = dead_letters.retry, takes = SELECTION },
  ["/api/dlq/drop"] = { run = dead_letters.drop, takes = SELECTION },
  ["/api/pause"] = switch("pause"),
  ["/api/resume"] = switch("resume"),
  ["/api/restart"] = { run = restart, takes = { "listener" }, needs = "listener" },
  ["/api/forget"] = { run = forget, takes = { "listener" }, needs = "listener" },
  ["/api/reload"] = { run = reload },
  ["/api/unsubscribe"] = { run = queues.unsubscribe, takes = { "name", "connection", "local" }, needs = "name" },
  ["/api/delete"] = { run = deletion.run, takes = { "destinations", "unused", "purge", "dryRun" } },
  ["/api/compact"] = { run = compact },
  ["/api/backup"] = { run = backup, takes = { "path" }, needs = "path" },
}

local FILE_TYPES = {
  html = "text/html; charset=utf-8",
  css = "text/css; charset=utf-8",
  js = "text/javascript; charset=utf-8",
  svg = "image/svg+xml",
}

---@param request moonbean.ApiRequest
---@param allowed string as the Allow header lists them
local function check_method(request, allowed)
  if not (", " .. allowed .. ","):find(" " .. request.method .. ",", 1, true) then
    error({ allow = allowed }, 0)
  end
end

---@param request moonbean.ApiRequest
---@return moonbean.ApiResponse
local function answer(request)
  local route = ROUTES[request.path]
  if route then
    check_method(request, route.reads and "GET, HEAD, POST" or "POST")
    local result = route.run(request, arguments.read(request, route.takes or {}, route.needs))
    if result then request.write(json.encode(result, { lossy = true }), "\n") end
    return { type = "application/json" }
  elseif request.path == "/metrics" then
    check_method(request, "GET, HEAD")
    metrics.write(request)
    return { type = metrics.CONTENT_TYPE }
  end
  local path = request.path == "/" and "/index.html" or request.path
  local content = embedded.read("console" .. path)
  if not content then reply.refuse("not_found", "there is nothing at %s", request.path) end
  return { type = FILE_TYPES[path:match("%.(%a+)$")], body = content }
end

--- Raises only for a bug.
---@param request moonbean.ApiRequest
---@return moonbean.ApiResponse
function api.serve(request)
  local ok, response = xpcall(answer, debug.traceback, request)
  if not ok and type(response) ~= "table" then error(response, 0) end
  return response
end

return api
