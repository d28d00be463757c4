---@meta moonbean.native.c_module
-- Lua's C modules, loaded from a snapshot of their files.

local c_module = {}

--- A path for package.loadlib at which these bytes stay, unchanged, until the process ends.
--- A problem is worded to follow the file's name.
---@param content string of a shared library
---@return string?, string?
function c_module.place(content) end

return c_module
