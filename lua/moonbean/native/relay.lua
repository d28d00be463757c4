---@meta moonbean.native.relay
-- Stands in, for moonbean.testing, for the links that forward what handlers on PostgreSQL have sent.

local relay = {}

--- Moves all of it into the broker, but for timers that are not yet due by the host's clock.
---@param broker moonbean.Broker
---@param name string the connection's
---@return integer? moved
---@return any next_timer_ms how long until the first of those is due; or the error
function relay.collect(broker, name) end

return relay
