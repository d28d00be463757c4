---@meta moonbean.native.identity
-- What the database holds under listeners' identities. Failures return nil, text and a code.

--- A `value` has its key and text. A `once` names an identity that has keys. A `queue` has a
--- subscription's topic as its text, and its depth. A `hold` has a queue's name, and the holder of a
--- strict listener that waits for a retry there.
---@class moonbean.StateRow
---@field kind "value"|"once"|"queue"|"hold"
---@field name string
---@field text string?
---@field number string? in decimal

local identity = {}

--- Reads what is committed. A file that does not exist has no rows.
---@param source string|moonbean.Broker a path, or the broker whose file it is
---@return moonbean.StateRow[]?, string?, moonbean.FaultCode?
function identity.state(source) end

--- What marks the retries that a strict listener with this identity waits for.
---@param name string
---@return string
function identity.holder(name) end

--- Deletes some of the identity's once keys in one commit, and returns how many: 0 when none is left.
---@param broker moonbean.Broker
---@param name string
---@return number?, string?, moonbean.FaultCode?
function identity.drop_once_keys(broker, name) end

return identity
