-- Failures that are the user's to fix. They travel as errors, and are shown without a traceback.
local failure = {}

---@class moonbean.Failure
---@field text string
---@field usage boolean? the command line is wrong
local Failure = { __tostring = function(self) return self.text end }

---@param format string
---@param ... any
function failure.raise(format, ...)
  error(setmetatable({ text = format:format(...) }, Failure))
end

---@param format string
---@param ... any
function failure.usage(format, ...)
  error(setmetatable({ text = format:format(...), usage = true }, Failure))
end

--- `assert`, for the `nil, text` of a call that can fail. False is not a failure.
---@generic T
---@param value T?
---@param text any
---@param ... any
---@return T, any
function failure.must(value, text, ...) -- luacheck: no unused args
  if value == nil then failure.raise("%s", text) end
  return value, text
end

local function classify(problem)
  return getmetatable(problem) == Failure and problem or debug.traceback(tostring(problem), 2)
end

local function conclude(ok, result, ...)
  if ok then return result, ... end
  if getmetatable(result) ~= Failure then error(result, 0) end
  return nil, result.text, result.usage
end

--- Calls `action`, and turns a failure into nil, its text and whether it is one of usage. Any other
--- error is a bug, and goes on with its traceback.
---@param action function
---@param ... any
---@return any ...
function failure.catch(action, ...)
  return conclude(xpcall(action, classify, ...))
end

return failure
