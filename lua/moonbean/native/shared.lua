---@meta moonbean.native.shared
-- The broker's tables in PostgreSQL, for the management API.

local shared = {}

--- Runs one statement in a transaction of its own, and waits for it.
---@param connection string
---@param sql string whose result is one text or json value
---@param ... string for $1 and on
---@return string?, string?, moonbean.FaultCode?
function shared.ask(connection, sql, ...) end

return shared
