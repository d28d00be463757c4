---@meta moonbean.native.json

local json = {}

--- JSON's null in an array or alone. A null member of an object reads as nil.
---@type lightuserdata
json.null = nil

--- Integers beyond 2^53 become `int64_t`, or `uint64_t` beyond that.
---@param text string
---@return any value nil for bad input
---@return string? error names the line and column
function json.decode(text) end

---@class moonbean.JsonStyle
---@field pretty boolean? indents, and sorts members by name
---@field lossy boolean? for display: U+FFFD for bytes that are not UTF-8, null for NaN and infinity

--- Raises for a value that JSON cannot hold, and names its place.
---@param value any
---@param style moonbean.JsonStyle?
---@return string
function json.encode(value, style) end

--- Marks a table as an array, so that it is `[]` when empty. An unmarked empty table is `{}`.
---@generic T: table
---@param list T? a new table by default
---@return T
function json.array(list) end

return json
