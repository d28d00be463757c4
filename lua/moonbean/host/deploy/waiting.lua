-- The listeners that wait for their PostgreSQL data sources. Each server is prepared for its
-- listeners in their order, since one's migrations may build on another's. Nothing here blocks
-- unless it is asked to.
local listener = require("moonbean.host.listener")
local native = require("moonbean.native.postgres")
local postgres = require("moonbean.host.postgres")
local process = require("moonbean.native.process")
local tables = require("moonbean.common.tables")

local waiting = {
  --- What a listener waits for until there is more to say.
  PREPARING = "connecting, and applying the migrations",
}

local RETRY_MS = 500

--- One pass over a server's listeners.
---@class moonbean.Round
---@field queue moonbean.Listener[] those that have yet to be tried
---@field job moonbean.Preparation? the first one's
---@field starts_at_ms number
---@field blocked boolean? one could not be prepared yet, so a later one's failure proves nothing

---@class moonbean.Waiting
---@field private rounds table<string, moonbean.Round> by the server's name
---@field private troubles table<string, string> likewise: the last error that was logged
local Waiting = {}
Waiting.__index = Waiting

---@return moonbean.Waiting
function waiting.new()
  return setmetatable({ rounds = {}, troubles = {} }, Waiting)
end

--- Cancels what is under way on that server, whose listeners or settings have changed.
---@param name string
function Waiting:reset(name)
  local round = self.rounds[name]
  if round and round.job then native.drop(round.job) end
  self.rounds[name] = nil
end

--- Whether a round is under way on that server.
---@param name string?
---@return boolean
function Waiting:is_busy(name)
  local round = self.rounds[name]
  return round ~= nil and round.starts_at_ms == math.huge
end

function Waiting:close()
  for name in pairs(self.rounds) do
    self:reset(name)
  end
end

--- Notes why the listener goes on waiting. Each new reason is logged once.
---@param each moonbean.Listener
---@param problem string
function Waiting:defer(each, problem)
  local name = assert(each.deployment.dataSource)
  -- A failure to connect is logged where it happens.
  if each.waiting ~= problem and self.troubles[name] ~= problem and native.status(name).error ~= problem then
    process.log("error", "a listener must wait for its data source", "listener", each.name, "connection", name,
      "error", problem)
  end
  each.waiting, self.troubles[name] = problem, problem
end

-- Returns whether the round is over, or nil while its job runs.
---@private
function Waiting:step(name, round, blocks, conclude)
  local each = round.queue[1]
  round.job = round.job or postgres.prepare(name, each and each.deployment)
  local ok, problem, code = native.outcome(round.job, blocks)
  if ok == nil then return nil end
  native.drop(round.job)
  round.job = nil
  if code == "unavailable" or not each then
    round.blocked = true
    for _, other in ipairs(round.queue) do
      self:defer(other, problem)
    end
    return true
  end
  table.remove(round.queue, 1)
  if ok or code == "invalid" and not round.blocked then
    conclude(each, problem)
  else
    self:defer(each, problem)
  end
  round.blocked = round.blocked or each.waiting ~= nil
  return not round.queue[1]
end

--- Goes on with each server, until none has a round under way or `patience_ms` has passed.
---@param listeners moonbean.Listener[] all that are deployed
---@param patience_ms number
---@param conclude fun(each: moonbean.Listener, problem: string?) clears its `waiting`, or defers it
---@return boolean busy whether a round is still under way
function Waiting:advance(listeners, patience_ms, conclude)
  local queues, until_ms = {}, process.monotonic_ms() + patience_ms
  for _, each in ipairs(listeners) do
    local name = each.deployment.dataSource
    if name then queues[name] = tables.joined(queues[name] or {}, { each.waiting and each or nil }) end
  end
  for name, queue in pairs(queues) do
    local round = self.rounds[name]
    -- With nobody waiting, a round only finds out whether the server is back.
    if (queue[1] or native.status(name).error) and (not round or process.monotonic_ms() >= round.starts_at_ms) then
      listener.sort(queue)
      self.rounds[name] = { queue = queue, starts_at_ms = math.huge }
    end
  end
  local busy
  repeat
    local blocks, stepped = process.monotonic_ms() < until_ms, false
    busy = false
    for name, round in tables.sorted(self.rounds) do
      if self:is_busy(name) then
        local over = self:step(name, round, blocks, conclude)
        if over then round.starts_at_ms = process.monotonic_ms() + (round.blocked and RETRY_MS or 0) end
        busy, stepped = busy or not over, stepped or over ~= nil
      end
    end
  until not busy or not (blocks or stepped)
  return busy
end

return waiting
