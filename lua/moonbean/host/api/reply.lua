-- What the API's routes answer: JSON, or a refusal that they raise.
local json = require("moonbean.json")

local reply = {}

--- Ends the route with an error for the client.
---@param code moonbean.FaultCode
---@param format string
function reply.refuse(code, format, ...)
  error({ code = code, error = format:format(...) }, 0)
end

--- Passes on a binding's result, and turns its failure into a refusal.
---@generic T
---@param result T?
---@param text string?
---@param code moonbean.FaultCode?
---@return T
function reply.check(result, text, code)
  if result == nil then reply.refuse(code or "system", "%s", text) end
  return result
end

--- Marks a list, so that it is `[]` even when it is empty.
---@param items any[]?
---@return any[]
function reply.list(items)
  return json.array(items or {})
end

return reply
