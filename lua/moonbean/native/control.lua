---@meta moonbean.native.control
-- Requests from any of the host's threads to the main one, which owns the deployment.
-- Requests, replies and snapshots are plain data, copied between Lua states.

--- `reload` answers `{ listeners = moonbean.DeployResult[], errors = string[] }`, where `errors`
--- are those of the configuration or the directory. `pause`, `resume` and `restart` answer `{}`, and
--- `forget` answers `{ forgotten = ... }`.
---@alias moonbean.ControlRequest
---| { action: "reload" }
---| { action: "pause"|"resume"|"restart"|"forget", listener: string }

---@class moonbean.ControlReply
---@field error string? why the request was refused
---@field code moonbean.FaultCode? with `error`: "not_found", or "unavailable" during shutdown
---@field listeners moonbean.DeployResult[]?
---@field forgotten table? see Deployer:forget
---@field errors string[]?
---@field warnings string[]? about the configuration, or the listeners as a whole

---@class moonbean.Snapshot
---@field version string
---@field startedAt number epoch milliseconds
---@field ready boolean every listener has loaded at least once, and the host is not stopping
---@field refusing string|false why the database refuses producers, until it has worked for a while
---@field urls table<"nng"|"stomp"|"http"|"webhooks", string> as bound
---@field reloading boolean
---@field loadErrors { name: string, file: string, error: string }[] scripts whose last load failed
---@field errors string[] of the last reload's configuration or directory
---@field deadLetterQueues string[] those whose names need not start with DLQ.
---@field listenerNames table<string, string> by identity
---@field schedules moonbean.ScheduleStatus[]
---@field waits table<string, moonbean.Wait> by name: the listeners that cannot use their data sources

---@class moonbean.Wait
---@field cause string
---@field paused boolean? by an operator or its script as well
---@field brief boolean nothing has gone wrong so far

local control = {}

--- Waits for the main thread's reply, so never call it from an event loop or the main thread.
---@param request moonbean.ControlRequest
---@return moonbean.ControlReply
function control.call(request) end

--- What the main thread last published. It does not wait, even during a reload.
---@return moonbean.Snapshot
function control.snapshot() end

-- The rest is for the main thread.

---@param snapshot moonbean.Snapshot
function control.publish(snapshot) end

--- A descriptor that is readable while a request waits.
---@return integer
function control.descriptor() end

--- Answers the waiting request, if there is one, with what `handler` returns.
---@param handler fun(request: moonbean.ControlRequest): moonbean.ControlReply
function control.serve(handler) end

--- Refuses waiting and later requests.
function control.close() end

return control
