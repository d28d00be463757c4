---@meta moonbean.native.events
-- What the main thread waits for. Failures return nil and text.

local events = {}

--- Blocks HUP, INT and TERM, and returns a descriptor that is readable while one is pending. Call
--- it before any thread starts, as threads inherit the block.
---@return integer?, string?
function events.catch_signals() end

--- The signals that have come since the last call. It does not wait.
---@param descriptor integer
---@return { HUP: boolean?, INT: boolean?, TERM: boolean? }
function events.take_signals(descriptor) end

--- From now on INT ends the process at once.
function events.exit_on_interrupt() end

--- A descriptor that is readable after a change in a watched directory. Reading it clears that.
---@return integer?, string?
function events.open_watcher() end

--- Watching a directory again does nothing, and a deleted one is forgotten.
---@param watcher integer
---@param directory string
---@return true?, string?, integer?
function events.watch(watcher, directory) end

--- Waits until one of up to four descriptors is readable, and returns for each whether it is.
---@param timeoutMs number? nil for no limit
---@param ... integer? a nil is never readable
---@return boolean ...
function events.wait(timeoutMs, ...) end

return events
