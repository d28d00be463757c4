---@meta moonbean.native.postgres
-- The PostgreSQL servers of this process, by the names of their connections.

---@class moonbean.PostgresSettings
---@field url string
---@field user string?
---@field password string?
---@field database string? in place of the URL's
---@field tls boolean? verifies the server
---@field ca string?
---@field certificate string?
---@field key string?
---@field poolSize integer?

local postgres = {}

--- Whether libpq can be loaded, and can parse it. The error quotes none of it.
---@param url string
---@return true?, string?, moonbean.FaultCode?
function postgres.check_url(url) end

--- It connects to nothing. New settings apply to each connection as it comes back to the pool.
---@param name string
---@param settings moonbean.PostgresSettings? nil to close it
function postgres.configure(name, settings) end

---@param name string
---@return { open: integer, inUse: integer, error: string? }
function postgres.status(name) end

--- For shutdown: from now on a silent server is given up on after a moment.
function postgres.stop_waiting() end

return postgres
