---@meta moonbean.native.selector
-- Message selectors. Failures return nil, text that names the column, and a code.

local selector = {}

---@param text string
---@return true?, string?, moonbean.FaultCode?
function selector.check(text) end

--- Tries a selector on a message that is made for the purpose.
---@param text string
---@param properties table<string, any> typed, as from a listener
---@param headers table<string, string|number> as in a frame, with a `destination`
---@param deliveryCount integer? 1 by default
---@return boolean?, string?, moonbean.FaultCode?
function selector.matches(text, properties, headers, deliveryCount) end

return selector
