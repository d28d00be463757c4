-- Whether the database keeps producers out. After a failed commit the broker refuses them only for a
-- moment, and then lets the next one try. A health check needs an answer that holds until the cause is
-- gone, and that changes back although a load balancer has stopped sending producers.
local broker = require("moonbean.native.broker")
local process = require("moonbean.native.process")

local readiness = {
  --- How /readyz's reason starts.
  REFUSING = "producers are being refused: ",
  --- Less than the shortest time for which the broker refuses.
  LOOK_EVERY_MS = 200,
}

local CALM_MS = 2000
-- The trial commit has to need more room than a page that happens to be free.
local TRIAL_KEY, TRIAL_BYTES = "trial", 64 * 1024

---@class moonbean.Readiness
---@field private broker moonbean.Broker
---@field private reason string?
---@field private seen_ms number
local Readiness = {}
Readiness.__index = Readiness

---@param handle moonbean.Broker
---@return moonbean.Readiness
function readiness.open(handle)
  return setmetatable({ broker = handle, seen_ms = 0 }, Readiness)
end

---@private
---@return string? problem
function Readiness:try_commit()
  local ok, problem = broker.commit(self.broker, {}, { [TRIAL_KEY] = ("."):rep(TRIAL_BYTES) })
  if not ok then return problem end
  return (select(2, broker.commit(self.broker, {}, { [TRIAL_KEY] = false })))
end

--- Why producers are refused. The reason stands until none has been for a while, and a commit works.
---@return string?
function Readiness:refusal()
  local problem = broker.refusal(self.broker)
  if not problem and self.reason and process.monotonic_ms() - self.seen_ms >= CALM_MS then
    self.reason, problem = nil, self:try_commit()
  end
  if problem then self.reason, self.seen_ms = problem, process.monotonic_ms() end
  return self.reason
end

return readiness
