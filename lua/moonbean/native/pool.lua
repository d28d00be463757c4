---@meta moonbean.native.pool
-- Runs listeners. Failures return nil, text and a code. `status`, `pause` and `resume` may be
-- called from any state at any time; the other calls come from one state.

---@alias moonbean.Pool lightuserdata
---@alias moonbean.Script lightuserdata

---@class moonbean.Source
---@field path string as errors and tracebacks name it
---@field source string

---@class moonbean.ScriptSource: moonbean.Source
---@field libs table<string, moonbean.Source>? by module name, for `require`
---@field timeoutMs number? for running the file's top level; 5000 by default
---@field memoryLimitBytes number? until it is deployed; 128 MiB by default

--- A listener's validated settings. Destinations are canonical.
---@class moonbean.Deployment
---@field name string
---@field identity string? what its once keys are stored under; its name by default
---@field holder string? marks the retries that it waits for if it is strict; see moonbean.native.identity
---@field destination string "/inbound/IDENTITY" for a listener on an outside connection
---@field selector string?
---@field subscription string? a topic subscription's identity
---@field durable boolean? of that subscription
---@field shared boolean? of that subscription
---@field transaction "REQUIRED"|"NOT_SUPPORTED"|"BEAN"
---@field maxSession integer
---@field maxDeliveries integer
---@field redeliveryDelayMs number
---@field redeliveryMultiplier number
---@field maxRedeliveryDelayMs number
---@field deadLetterQueue string?
---@field timeoutMs number bounds onStart and onStop too
---@field writerTimeoutMs number
---@field memoryLimitBytes number
---@field jit boolean?
---@field dataSource string? a PostgreSQL server; the caller has applied the migrations there
---@field isolation string? on that server
---@field waiting boolean? only holds the listener's place: it takes no message, and its hooks do not run
---@field paused boolean?
---@field limits moonbean.Limits?
---@field migrations table<string, string>? SQL by name
---@field replyConnection string? the outside connection that it consumes from, where `ctx:reply` sends
---@field batchSize integer? makes its handler take a list of messages
---@field batchWaitMs number?
---@field batchKey string?
---@field outgoing string? where its handler's result is sent
---@field outgoingConnection string?
---@field settings table? plain data, for `ctx.settings`
---@field connections string[]? the names that `ctx:send` accepts as `connection`

--- Counts are kept across reloads.
---@class moonbean.ListenerStatus
---@field name string
---@field path string
---@field destination string
---@field state "running"|"paused"|"draining"|"held"
---@field tooManyAbandoned boolean? to go on
---@field abandoned number threads that its calls have left behind
---@field instances integer
---@field busy integer instances that are in a call
---@field maxSession integer
---@field acknowledged number
---@field failed number attempts that failed and will be retried
---@field deadLettered number rejected, or failed for the last time
---@field snoozed number
---@field handlerTime moonbean.Histogram
---@field lastError string?
---@field lastErrorTime number? epoch milliseconds
---@field dataSource string? its PostgreSQL connection. The fields below come with it
---@field dataSourceConnections integer? that the host has open to that server
---@field dataSourceConnectionsInUse integer?
---@field commits number? transactions that it has committed there, each for a bundle of messages
---@field conflicts number? transactions that met another, and were run again
---@field repeatsSkipped number? redeliveries that had already taken effect
---@field dataSourceDown string? why it cannot be used
---@field dataSourceRetryTime number? epoch milliseconds

---@class moonbean.PoolOptions
---@field crashFile string? notes the messages in flight, so that one that kills the host is known
---@field surroundings userdata? stands in for HTTP and the passing of time: see test_kit.lua

local pool = {}

-- In a script's description, values that are not plain data are "\0function", "\0userdata",
-- "\0thread" and "\0cdata". A table met inside itself is "\0cycle".

---@param broker moonbean.Broker
---@param options moonbean.PoolOptions?
---@return moonbean.Pool?, string?, moonbean.FaultCode?
function pool.open(broker, options) end

--- Lets running handlers finish, and starts no more. A crash now ends the process instead of restarting it.
---@param handle moonbean.Pool
function pool.stop(handle) end

--- Stops, runs onStop, and frees every listener. Close the broker afterwards.
---@param handle moonbean.Pool
function pool.close(handle) end

--- Runs a script's top level in a new state, with bounded time and memory. Every instance is made
--- from this snapshot. The description is a plain copy of what the script returned, of any type.
---@param source moonbean.ScriptSource
---@return moonbean.Script? script
---@return any description or the error, with file and line
function pool.load(source) end

--- Frees a script that is not going to be deployed.
---@param script moonbean.Script
function pool.discard(script) end

--- Adds a listener, or replaces the one of that name, or else of that identity: drain, migrate, onStart,
--- swap, the old onStop. After a failure the old version goes on. It takes the script, whatever the result.
---@param handle moonbean.Pool
---@param script moonbean.Script
---@param deployment moonbean.Deployment
---@return true?, string?, moonbean.FaultCode?
function pool.deploy(handle, script, deployment) end

--- Lets its running handlers finish, runs onStop, and removes it.
---@param handle moonbean.Pool
---@param name string
---@return true?, string?, moonbean.FaultCode?
function pool.undeploy(handle, name) end

--- Running handlers finish, and no more start. It does not wait, and stores nothing.
---@param handle moonbean.Pool
---@param name string
---@return true?, string?, moonbean.FaultCode?
function pool.pause(handle, name) end

---@param handle moonbean.Pool
---@param name string
---@return true?, string?, moonbean.FaultCode?
function pool.resume(handle, name) end

--- In no particular order.
---@param handle moonbean.Pool
---@return moonbean.ListenerStatus[]
function pool.status(handle) end

--- Waits until no handler runs, none has a message to take, and their work is committed.
---@param handle moonbean.Pool
---@param timeoutMs number
---@return boolean idle false if the time ran out
function pool.await_idle(handle, timeoutMs) end

return pool
