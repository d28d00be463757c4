---@meta moonbean.native.selector
-- Message selectors. Failures return nil, text that names the column, and a code.

local selector = {}

---@param text string
---@return true?, string?, moonbean.FaultCode?
function selector.check(text) end

---@class moonbean.TrialMessage
---@field properties table<string, any>? typed, as from a listener
---@field type string? as from a listener
---@field priority integer? as from a listener
---@field headers table<string, string>? as from a frame

--- Tries a selector on a message to /queue/trial that is made for the purpose.
---@param text string
---@param message moonbean.TrialMessage
---@param deliveryCount integer? 1 by default
---@return boolean?, string?, moonbean.FaultCode?
function selector.matches(text, message, deliveryCount) end

return selector
