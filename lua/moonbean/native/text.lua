---@meta moonbean.native.text
-- Text for terminals. For the main thread.

local text = {}

--- One line, in which control characters and bytes that are not UTF-8 are written as escapes.
---@param bytes string
---@param columns integer? what goes past this width is replaced by "..."
---@return string line
---@return integer width
function text.printable(bytes, columns) end

---@param descriptor integer
---@return boolean
function text.is_terminal(descriptor) end

return text
