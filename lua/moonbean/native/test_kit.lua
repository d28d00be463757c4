---@meta moonbean.native.test_kit
-- What moonbean.testing needs from C.

local test_kit = {}

--- Surroundings for `pool.open`, to be kept until the pool is closed. `ctx:sleep` advances the clocks
--- instead of waiting. `http` gets each request as it would be sent, and returns `{ status, headers, body }`,
--- or nil and the text that the handler sees raised. It runs only while the caller waits for the pool.
---@param broker moonbean.Broker
---@param http fun(request: table): table?, string?
---@return userdata
function test_kit.simulate(broker, http) end

--- Whether a message with these headers would fit under every maxDepth. True for one that is invalid.
---@param broker moonbean.Broker
---@param headers table
---@return boolean
function test_kit.has_room(broker, headers) end

--- While it is stopped, real time does not move the clock that tests advance.
---@param stopped boolean
function test_kit.stop_clock(stopped) end

return test_kit
