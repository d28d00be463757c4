---@meta moonbean.native.database
-- The database file as a whole. Failures return nil, text and a code.

local database = {}

--- Copies the database at `source`, which a host may be using, to a new file that is consistent
--- and synced. It blocks this thread alone. A `target` that exists is refused as a "conflict".
---@param source string|moonbean.Broker a path, or the broker whose file it is
---@param target string
---@return number? bytes, string?, moonbean.FaultCode?
function database.backup(source, target) end

--- Gives the file's free space back. It blocks. `pendingBytes` follow when a reader has finished.
---@param broker moonbean.Broker
---@return { beforeBytes: number, afterBytes: number, pendingBytes: number, stalledMs: number }?
---@return string?, moonbean.FaultCode?
function database.compact(broker) end

--- Tries each listener's migrations in turn on a scratch database. If the file at `path` exists,
--- the scratch database starts with its tables, their first rows and its applied migrations; the
--- file itself is only read. Returns the error of each listener that has one, by its index.
---@param listeners table<string, string>[] each listener's `migrations`, in deployment order
---@param path string?
---@return table<integer, string>?, string?, moonbean.FaultCode?
function database.check_migrations(listeners, path) end

--- Runs one statement as a handler would, and commits it. Parameters and values are as in ctx.db.
---@param broker moonbean.Broker
---@param sql string
---@param ... any
---@return table[]? rows, string?, moonbean.FaultCode?
function database.query(broker, sql, ...) end

--- As `query`, but returns the number of rows changed and the last rowid.
---@param broker moonbean.Broker
---@param sql string
---@param ... any
---@return number? changes, number|string|nil, moonbean.FaultCode?
function database.exec(broker, sql, ...) end

--- How often a listener's calls have held the writer for long, and advice if one has lately.
---@param broker moonbean.Broker
---@param listener string
---@return number count, string? advice
function database.long_holds(broker, listener) end

return database
