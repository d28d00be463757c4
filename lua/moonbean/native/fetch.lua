---@meta moonbean.native.fetch

local fetch = {}

--- A GET, or a POST if there is `json`. It uses no proxy. With no reply, it returns nil and why.
---@param request { url: string, json: string?, authorization: string?, ca: string?, timeoutMs: number }
---@return integer? status
---@return string body
function fetch.request(request) end

return fetch
