---@meta moonbean.native.http
-- The HTTP port and the webhook port. They run on the event loop of moonbean.native.net, with its
-- users, certificate and limits, so start that first and stop it last. There is one of each in a
-- process. Failures return nil, text and a code.

--- What the management API's own Lua states know about the host.
---@class moonbean.HttpHost
---@field broker moonbean.Broker
---@field pool moonbean.Pool
---@field urls table<"nng"|"stomp"|"http"|"webhooks", string> as bound

local http = {}

--- Serves sends, health checks, the management API, metrics and the console.
--- Returns the URL as bound, which differs from the one given if that has port 0.
---@param options { url: string, broker: moonbean.Broker, pool: moonbean.Pool }
---@return string? url, string?, moonbean.FaultCode?
function http.listen(options) end

--- Serves webhooks, which need no credentials on any address.
---@param options { url: string, broker: moonbean.Broker }
---@return string? url, string?, moonbean.FaultCode?
function http.listen_webhooks(options) end

--- Replaces the webhooks' routes, at start and on a reload.
---@param routes table<string, string> canonical destinations by path, such as "/github"
function http.set_webhooks(routes) end

--- Sets the addresses that /api/info and /api/status report.
---@param urls table<"nng"|"stomp"|"http"|"webhooks", string> as bound
function http.set_urls(urls) end

--- Sets the answer of /readyz: 200, or 503 with the reason. It starts as not ready.
---@param ready boolean
---@param reason string?
function http.set_ready(ready, reason) end

--- Refuses new sends and API calls with 503 and turns /readyz to 503, without waiting.
--- Sends already accepted are still answered.
function http.quiesce() end

--- Answers what is pending, closes both ports and joins the API's threads. Call it before the pool
--- closes, and once native.control refuses calls. It does nothing if no port is open.
function http.close() end

return http
