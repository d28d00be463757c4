---@meta moonbean.native.embedded
-- The files that the build puts inside the executable.

local embedded = {}

---@param path string below lua/, or console/NAME
---@return string?
function embedded.read(path) end

return embedded
