-- Runs listeners on the real engine, inside `moonbean test`, with a temporary database. Each call
-- returns once the listeners have nothing left to do, so a spec never has to wait.
local bodies = require("moonbean.native.body")
local broker = require("moonbean.native.broker")
local database = require("moonbean.native.database")
local engine = require("moonbean.testing.engine")
local holds = require("moonbean.host.api.holds")
local json = require("moonbean.json")
local naming = require("moonbean.native.naming")
local pool = require("moonbean.native.pool")
local postgres = require("moonbean.native.postgres")
local sources = require("moonbean.host.sources")

local testing = {}

---@class moonbean.TestOptions
---@field settings table? every started listener's `ctx.settings`
---@field activationConfig moonbean.ActivationConfig? overrides every started listener's
---@field destinations table? as in the configuration
---@field connections table? as in the configuration; none is opened, but for throwaway databases
---@field schedules table? as in the configuration; they fire as the clock is advanced
---@field realTime boolean? false makes the clock move only when it is advanced
---@field http moonbean.FakeHttp? see `fakeHttp`

--- Returns a reply, whose fields default to 200, no headers and no body; or nil and why none came.
---@alias moonbean.FakeHttp fun(request: moonbean.OutgoingRequest): table?, string?

---@class moonbean.TestMessage: moonbean.Message
---@field state "waiting"|"delayed"|"retrying"
---@field reason string? why a dead letter is one

---@class moonbean.TestHost
---@field requests moonbean.OutgoingRequest[] what listeners have asked of `ctx.http`, in order
---@field package engine any
local Host = {}
Host.__index = Host

---@type moonbean.TestHost?
local running

--- Like `assert`, but blames the line of the spec. Never make this a tail call.
local function must(value, problem)
  if value == nil then error(problem, 3) end
  return value
end

local function engine_of(self)
  if self ~= running then error("this test host has stopped; is the call missing its colon?", 3) end
  return self.engine
end

--- Stops the test host, if one runs. The next `start` and the end of the run do this too.
function testing.stop()
  local host = running
  running = nil
  if host then host.engine:close() end
end

--- Deploys listeners on a new database, in place of any that ran before.
---@param names string|string[] files beside the calling spec, without .lua
---@param options moonbean.TestOptions?
---@return moonbean.TestHost
function testing.start(names, options)
  testing.stop()
  local caller = debug.getinfo(2, "S").source:match("^@(.+)") or "."
  local started = must(engine.open(sources.parent(caller), names, options or {}))
  running = setmetatable({ engine = started, requests = started.requests }, Host)
  return running
end

--- Why the running listeners last failed, one line each. `moonbean test` shows it with a failure.
---@return string[]
function testing.errors()
  local lines = {}
  for _, status in ipairs(running and pool.status(running.engine.pool) or {}) do
    lines[#lines + 1] = status.lastError and ("%s last failed with: %s"):format(status.name, status.lastError)
  end
  return lines
end

--- Sends as `ctx:send` does, so properties keep their types.
---@param destination string
---@param body string|table a table goes as JSON
---@param options moonbean.SendOptions?
function Host:send(destination, body, options)
  must(engine_of(self):send(destination, body, options))
end

--- Sends as an outside producer does, so properties are text.
---@param destination string
---@param body string|table a table goes as JSON
---@param headers table<string, string>? by their names in a frame
function Host:produce(destination, body, headers)
  must(engine_of(self):produce(destination, body, headers))
end

--- Moves the host's clock forwards, and handles whatever falls due on the way.
---@param duration moonbean.Duration
function Host:advance(duration)
  must(engine_of(self):advance(duration))
end

--- As `moonbean retry-now`, for a queue or a subscription.
---@param destination string
function Host:retryNow(destination)
  local inside = engine_of(self)
  must(broker.retry_now(inside.broker, inside.stand_ins[destination] or broker.destination(destination) or destination))
  must(inside:settle())
end

--- Answers `ctx.http:request` from now on. Without a fake, every request fails.
---@param answer moonbean.FakeHttp
function Host:fakeHttp(answer)
  engine_of(self).http = answer
end

--- One of the test's databases. The host has these methods too, for its first listener's.
---@class moonbean.TestDatabase
---@field package host moonbean.TestHost
---@field package name string?
local Database = {}
Database.__index = Database

--- The throwaway database of a listener's data source, or with no name the host's own.
---@param name string? as in dataSourceLookup
---@return moonbean.TestDatabase
function Host:database(name)
  if name and not engine_of(self).throwaways[name] then error("no started listener has the data source " .. name, 2) end
  return setmetatable({ host = self, name = name }, Database)
end

local function run(self, method, ...)
  local is_database = getmetatable(self) == Database
  if (is_database and self.host or self) ~= running then
    return nil, "this test host has stopped; is the call missing its colon?"
  end
  local inside, name = assert(running).engine, self.name
  if not is_database then name = inside.data_source end
  local result, problem = (name and postgres or database)[method](name or inside.broker, ...)
  if not result then return nil, problem end
  if method == "query" then return result end
  local settled, raised = inside:settle()
  return settled and result, raised
end

--- As `ctx.db:query`.
---@param sql string
---@param ... any
---@return table[]
function Database:query(sql, ...)
  return (must(run(self, "query", sql, ...)))
end

--- As `ctx.db:row`.
---@param sql string
---@param ... any
---@return table?
function Database:row(sql, ...)
  return must(run(self, "query", sql, ...))[1]
end

--- As `ctx.db:value`, for a query with one column.
---@param sql string
---@param ... any
---@return any
function Database:value(sql, ...)
  local row = must(run(self, "query", sql, ...))[1] or {}
  local name, value = next(row)
  if name and next(row, name) then error("value takes a query with one column", 2) end
  return value
end

--- As `ctx.db:exec`, and committed at once.
---@param sql string
---@param ... any
---@return integer changed
function Database:exec(sql, ...)
  return (must(run(self, "exec", sql, ...)))
end

Host.query, Host.row, Host.value, Host.exec = Database.query, Database.row, Database.value, Database.exec

local Message = { __index = {} }

local function text_of(message)
  local encoding
  for name, value in pairs(message.properties) do
    if name:lower() == bodies.ENCODING_PROPERTY and type(value) == "string" then encoding = value end
  end
  return bodies.text(message.body, encoding, message.contentType)
end

function Message.__index.text(self)
  return (must(text_of(self)))
end

function Message.__index.json(self, options)
  return (must(json.decode(must(text_of(self)), options)))
end

local function as_messages(list)
  for _, message in ipairs(list) do
    message.reason = message.properties.deadLetterReason
    setmetatable(message, Message)
  end
  return list
end

--- What waits on a queue, or all that has been published to a topic.
---@param destination string
---@param options { connection: string }? what has been sent there on an outside connection
---@return moonbean.TestMessage[]
function Host:messages(destination, options)
  local inside, found = engine_of(self), {}
  local name, queue = destination, options and options.connection and naming.PREFIX.outbound .. options.connection
  if not queue then
    name = must(broker.destination(destination))
    queue = naming.split(name) == "topic" and engine.TOPICS or name
  end
  for _, message in ipairs(inside:browse(queue)) do
    -- PostgreSQL has made the name canonical.
    local sent_there = message.destination == name or message.destination == broker.destination(name)
    if queue == name or sent_there then found[#found + 1] = message end
  end
  return as_messages(found)
end

--- The dead letters of all the listeners.
---@return moonbean.TestMessage[]
function Host:deadLetters()
  return as_messages(engine_of(self):dead_letters())
end

--- A listener's counts, its `state` and its `holds`, as in the host's status.
---@param name string
---@return moonbean.ListenerReport
function Host:listener(name)
  local inside = engine_of(self)
  local listeners = pool.status(inside.pool) --[=[@as moonbean.ListenerReport[]]=]
  holds.assign(listeners, broker.status(inside.broker).holds)
  for _, status in ipairs(listeners) do
    if status.name == name then return status end
  end
  error(("no listener named %s was started"):format(name), 2)
end

return testing
