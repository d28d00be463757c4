---@meta moonbean.native.adapters
-- The process's links to outside systems. A link is one direction of a connection: what one
-- listener consumes, or what handlers send. `status` and `pause` work from any thread and Lua state;
-- the rest belongs to moonbean.host.adapters.

---@alias moonbean.Link lightuserdata

---@class moonbean.LinkStatus
---@field connection string
---@field adapter string
---@field direction "inbound"|"outbound"|"retry"|"relay"
---@field listener string? inbound only
---@field destination string? inbound only: the outside system's name for it
---@field state "connecting"|"connected"|"disconnected"|"paused"
---@field lastError string? why it is disconnected; never holds a credential
---@field inFlight number fetched or forwarded, and not yet acknowledged
---@field received number this and the rest are counters
---@field acknowledged number
---@field skipped number not wanted by the listener's selector
---@field forwarded number
---@field rejected number dead-lettered because the outside system can never take them
---@field failures number connections lost or refused
---@field lost number messages that were discarded before the listener got them
---@field lastLoss string? why, the last time

---@class moonbean.LinkOptions
---@field connection string
---@field adapter string
---@field settings table<string, string> the connection's, and the adapter's view of the listener
---@field role "retry"|"relay"|"keeper"|nil for the further links of a PostgreSQL connection
---@field listener string? makes the link inbound
---@field destination string?
---@field selector string?
---@field paused boolean?

local adapters = {}

--- Every link, ordered by connection, with the outbound link first.
---@return moonbean.LinkStatus[]
function adapters.status() end

--- Stops or resumes fetching for a listener. Does nothing for one that uses the local store.
---@param listener string
---@param paused boolean
function adapters.pause(listener, paused) end

--- Whether this build has the adapter and its library loads.
---@param adapter string
---@return true?, string?
function adapters.available(adapter) end

--- Whether a queue or a topic in PostgreSQL can have this name, which has no prefix.
---@param name string
---@param wildcards boolean
---@return true?, string?
function adapters.check_name(name, wildcards) end

--- The script that creates or upgrades the schema moonbean.
---@return string
function adapters.postgres_schema() end

--- Says what this host's store is called in PostgreSQL, before any handler runs.
---@param id string
function adapters.name_host(id) end

--- Starts a link, which connects in the background.
---@param broker moonbean.Broker
---@param options moonbean.LinkOptions
---@return moonbean.Link?, string?, moonbean.FaultCode?
function adapters.start(broker, options) end

--- Asks a link to fetch no more, without waiting.
---@param link moonbean.Link
function adapters.quiesce(link) end

--- Acknowledges what is finished, hands back the rest, and frees the link.
---@param link moonbean.Link
function adapters.stop(link) end

--- Restarts the host if stopping a link has left an adapter's library unusable.
function adapters.restart_if_stuck() end

return adapters
