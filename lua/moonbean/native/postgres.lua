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

---@alias moonbean.Preparation userdata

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
---@return { open: integer, inUse: integer, reached: boolean, error: string? }
function postgres.status(name) end

--- Starts to make the server ready for a listener, on another thread: our schema, then migrations.
---@param name string
---@param timeout_ms number for each statement
---@param ... string each migration's name and then its text, in order
---@return moonbean.Preparation
function postgres.prepare(name, timeout_ms, ...) end

--- Nothing while it runs. The code "invalid" blames a migration, and "unavailable" the server.
---@param job moonbean.Preparation
---@param waits boolean for a moment
---@return boolean? ok, string problem, moonbean.FaultCode
function postgres.outcome(job, waits) end

--- Cancels it if it still runs.
---@param job moonbean.Preparation
function postgres.drop(job) end

--- Runs one of the host's own statements, outside any transaction, and waits for it.
---@param name string
---@param sql string whose columns, if any, are text
---@return string[][]?, string?, moonbean.FaultCode?
function postgres.execute(name, sql) end

--- As `ctx.db:query`, in a transaction of its own.
---@param name string
---@param sql string
---@param ... any
---@return table[]?, string?, moonbean.FaultCode?
function postgres.query(name, sql, ...) end

--- As `ctx.db:exec`, likewise.
---@param name string
---@param sql string
---@param ... any
---@return integer?, string?, moonbean.FaultCode?
function postgres.exec(name, sql, ...) end

--- Makes this thread give up sooner on a silent server.
---@param wait_ms integer? nil for the usual patience
function postgres.limit_waits(wait_ms) end

--- For shutdown: from now on a silent server is given up on after a moment.
function postgres.stop_waiting() end

return postgres
