-- JSON that loses nothing.
local native = require("moonbean.native.json")

---@class moonbean.JsonStyle
---@field pretty boolean? indents, and sorts members by name
---@field lossy boolean? for display: U+FFFD for bytes that are not UTF-8, null for NaN and infinity

---@class moonbean.JsonOptions
---@field decimals "text"|"number"|nil "text" keeps any number but a 64-bit integer as its exact text

local json = {}

--- JSON's null, in an array or alone. A null member of an object reads as nil.
---@type lightuserdata
json.null = native.null

--- Returns the value, or nil and an error with its line and column. Integers beyond 2^53 become
--- `int64_t`, or `uint64_t` beyond that.
---@type fun(text: string, options: moonbean.JsonOptions?): any, string?
json.decode = native.decode

--- Raises for a value that JSON cannot hold, and names its place.
---@type fun(value: any, style: moonbean.JsonStyle?): string
json.encode = native.encode

--- Marks a table, or a new one, as an array: it is then `[]` when empty, and not `{}`.
---@type fun(list: table?): table
json.array = native.array

--- A value that is encoded as this very number, such as "12.50", with no quotes and no rounding.
---@type fun(text: string|integer): userdata
json.decimal = native.decimal

return json
