---@meta moonbean.native.http
-- The HTTP port and the webhook port. They use the users and certificate of moonbean.native.net.
-- There is one of each in a process. Failures return nil, text and a code.

---@class moonbean.HttpOptions
---@field url string
---@field broker moonbean.Broker
---@field pool moonbean.Pool? webhooks need none
---@field maxConnections number? 10,000 by default
---@field stallTimeoutMs number? 30 s by default

--- What moonbean.host.api is given, on one of the API's threads.
---@class moonbean.ApiRequest
---@field method string
---@field path string
---@field query { name: string, value: string }[]
---@field body string
---@field broker moonbean.Broker
---@field pool moonbean.Pool
---@field allows fun(action: "send"|"consume"|"administer", name: string?): true?, string?, moonbean.FaultCode?
---@field stopping fun(): boolean
---@field write fun(...: string) adds to the body of the answer
---@field rest fun() comes between the steps of long work, so that together such requests use one core

--- What it returns: a type and the rest of the body, an error and its code, or the methods that a 405 allows.
---@class moonbean.ApiResponse
---@field type string?
---@field body string?
---@field error string?
---@field code moonbean.FaultCode?
---@field allow string?

local http = {}

--- Serves sends, health checks, the management API, metrics and the console.
--- Returns the URL as bound, which differs from the one given if that has port 0.
---@param options moonbean.HttpOptions
---@return string? url, string?, moonbean.FaultCode?
function http.listen(options) end

--- Serves webhooks, which need no credentials on any address.
---@param options moonbean.HttpOptions
---@return string? url, string?, moonbean.FaultCode?
function http.listen_webhooks(options) end

--- Replaces the webhooks' routes, at start and on a reload.
---@param routes table<string, moonbean.Webhook> by path, such as "/github"
function http.set_webhooks(routes) end

--- Sets the answer of /readyz: 200, or 503 with the reason. Sends are refused until the first call.
---@param ready boolean
---@param reason string?
function http.set_ready(ready, reason) end

--- Refuses new sends and turns /readyz to 503, without waiting. Sends already accepted are still
--- answered, and a purge or retry that is under way gives up.
function http.quiesce() end

--- Answers what is pending, closes both ports and joins the API's threads. Call it before the pool
--- closes, and once native.control refuses calls.
function http.close() end

--- The largest body that a message may have.
---@return number bytes
function http.body_limit() end

return http
