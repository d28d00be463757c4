---@meta moonbean.native.net
-- The STOMP and NNG servers, and the users and certificate that every port shares, HTTP's too.
-- The order is: configure, open, (configure again on a reload), stop, close.

---@alias moonbean.Server lightuserdata

---@class moonbean.NetUser
---@field name string
---@field token string
---@field role "producer"|"consumer"|"admin"
---@field destinations string[]? patterns in any spelling: `orders.*`, `/topic/prices.#`

---@class moonbean.NetSecurity
---@field users moonbean.NetUser[]?
---@field tls { certificate: string, key: string }? paths of PEM files

---@class moonbean.ServerOptions
---@field protocol "stomp"|"nng"
---@field url string tcp:// or tls+tcp://, and ipc:// for NNG. Port 0 takes a free port
---@field maxConnections number? 10,000 by default
---@field stallTimeoutMs number? for a peer that stops in mid-frame or stops reading; 30 s by default

local net = {}

--- Sets the users and the certificate. Open connections are checked against the new users. On
--- failure nothing has changed.
---@param security moonbean.NetSecurity
---@return true?, string?, moonbean.FaultCode?
function net.configure(security) end

--- Starts serving, and returns the server and the URL that it bound. Beyond loopback it needs users.
---@param broker moonbean.Broker
---@param options moonbean.ServerOptions
---@return moonbean.Server?, string?, moonbean.FaultCode?
function net.open(broker, options) end

--- Stops intake: no new connection, message or delivery. Confirms still go out.
---@param server moonbean.Server
function net.stop(server) end

--- Stops, waits for the last confirms to go out, and closes every connection. Call it before the
--- broker closes.
---@param server moonbean.Server
function net.close(server) end

return net
