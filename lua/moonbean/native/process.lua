---@meta moonbean.native.process
-- What belongs to the process as a whole.

---@alias moonbean.LogLevel "debug"|"info"|"warn"|"error"

local process = {}

---@type string
process.VERSION = ""

---@return number
function process.monotonic_ms() end

---@return number
function process.wall_ms() end

---@param lowest moonbean.LogLevel|"off"
---@param json boolean
function process.configure_log(lowest, json) end

---@param level moonbean.LogLevel
---@param text string
---@param ... string|number|false|nil up to 8 names, each followed by its value; nil and false are left out
function process.log(level, text, ...) end

--- Call it before any thread starts.
---@param limits { body: number?, headers: number?, batch: number?, selector: number?, nesting: number? }
function process.set_limits(limits) end

--- Lets the process restart itself, and open as many descriptors as the system allows.
function process.become_host() end

--- Collects this state's garbage, and gives free memory back to the system.
function process.release_memory() end

--- Tells systemd, if that started the process with Type=notify.
---@param state string such as "READY=1"
function process.notify(state) end

return process
