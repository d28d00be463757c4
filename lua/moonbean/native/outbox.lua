---@meta moonbean.native.outbox
-- The thread that turns rows of moonbean_outbox into messages.

---@alias moonbean.Outbox lightuserdata

local outbox = {}

--- Call it after the destinations are declared.
---@param broker moonbean.Broker
---@return moonbean.Outbox?, string?, moonbean.FaultCode?
function outbox.start(broker) end

--- Call it before the broker closes. Rows that are left are sent after the next start.
---@param handle moonbean.Outbox
function outbox.stop(handle) end

--- The table's commented CREATE statement, for `moonbean schema`.
---@return string
function outbox.schema() end

return outbox
