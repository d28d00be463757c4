-- Walks through queues in the broker's bounded steps, so that no request holds up deliveries.
local broker = require("moonbean.native.broker")
local crypto = require("moonbean.crypto")
local json = require("moonbean.json")
local reply = require("moonbean.host.api.reply")

local walk = {}

local PAGE_MESSAGES = 100
local PAGE_BYTES = 4 * 1024 * 1024

--- Which messages a request is about.
---@class moonbean.Selection
---@field queues string[] canonical, in order
---@field selector string?
---@field ids string[]?

---@class moonbean.WalkOptions
---@field action "browse"|"remove"|"retry"
---@field limit number? the most messages to match in all
---@field dryRun boolean?
---@field bodyLimit number?
---@field start { queue: string, cursor: string? }?

--- Calls `visit` with each step until that returns true or the limit is reached.
--- Returns how many messages matched, and where a later walk would go on, if any are left.
---@param request moonbean.ApiRequest
---@param selection moonbean.Selection
---@param options moonbean.WalkOptions
---@param visit fun(messages: moonbean.StoredMessage[], queue: string): boolean?
---@return number, { queue: string, cursor: string? }?
function walk.steps(request, selection, options, visit)
  local count, enough, start = 0, false, options.start or { queue = "" }
  for _, queue in ipairs(selection.queues) do
    local cursor = queue == start.queue and start.cursor or nil
    local more = queue >= start.queue
    while more do
      if enough then return count, { queue = queue, cursor = cursor } end
      if request.stopping() then
        reply.refuse("unavailable", "the host is stopping; this had reached %d messages", count)
      end
      local step = reply.check(broker.walk(request.broker, {
        queue = queue,
        action = options.action,
        selector = selection.selector,
        ids = selection.ids,
        limit = options.limit and options.limit - count,
        dryRun = options.dryRun,
        bodyLimit = options.bodyLimit,
        cursor = cursor,
      }))
      count, cursor = count + step.count, step.cursor
      enough = visit(step.messages or {}, queue) or count == options.limit
      more = cursor ~= nil
      request.rest()
    end
  end
  return count, nil
end

local function is_utf8(text)
  return (pcall(json.encode, text))
end

--- The body as text, or nil if it is binary. A body that was cut short may end inside a character.
---@param message moonbean.StoredMessage
---@return string?
local function body_text(message)
  local body = message.body
  if is_utf8(body) then return body end
  local whole = #body < message.bodyBytes and body:gsub("[\194-\244][\128-\191]?[\128-\191]?$", "")
  return whole and is_utf8(whole) and whole or nil
end

--- Turns a message into its JSON form, in place. Returns about how many bytes that holds.
---@param message table a moonbean.StoredMessage
---@param queue string
---@return number
local function present(message, queue)
  local size, text = 400 + #message.body, body_text(message)
  message.queue, message.bodyBase64 = queue, not text and crypto.base64(message.body) or nil
  message.body = text
  for name, value in pairs(message.properties) do
    if type(value) == "string" then
      size = size + #name + #value
      if not is_utf8(value) then
        message.propertiesBase64 = message.propertiesBase64 or {}
        message.propertiesBase64[name] = crypto.base64(value)
      end
    end
  end
  return size
end

---@param cursor string?
---@return { queue: string, cursor: string? }?
local function read_cursor(cursor)
  if not cursor then return nil end
  local queue, rest = (crypto.fromHex(cursor) or ""):match("^(/[^\n]+)\n(.*)$")
  if not queue then reply.refuse("invalid", "cursor: expected one from an earlier reply") end
  return { queue = queue, cursor = rest ~= "" and rest or nil }
end

--- One page of messages. It ends early when it grows large.
---@param request moonbean.ApiRequest
---@param selection moonbean.Selection
---@param args { limit: number?, bodyLimit: number?, cursor: string? }
---@return { messages: table[], cursor: string? }
function walk.page(request, selection, args)
  local page, size = reply.list(), 0
  local _, rest = walk.steps(request, selection, {
    action = "browse",
    limit = args.limit or math.max(PAGE_MESSAGES, #(selection.ids or {})),
    bodyLimit = args.bodyLimit,
    start = read_cursor(args.cursor),
  }, function(messages, queue)
    for _, message in ipairs(messages) do
      size = size + present(message, queue)
      page[#page + 1] = message
    end
    return size >= PAGE_BYTES
  end)
  return { messages = page, cursor = rest and crypto.hex(rest.queue .. "\n" .. (rest.cursor or "")) }
end

--- Calls `visit` with each selected message, less its body.
---@param request moonbean.ApiRequest
---@param selection moonbean.Selection
---@param visit fun(message: moonbean.StoredMessage, queue: string)
function walk.each(request, selection, visit)
  walk.steps(request, selection, { action = "browse", bodyLimit = 0 }, function(messages, queue)
    for _, message in ipairs(messages) do
      visit(message, queue)
    end
  end)
end

--- Those of the selection's ids that no selected message has.
---@param request moonbean.ApiRequest
---@param selection moonbean.Selection
---@return string[]
local function missing_ids(request, selection)
  local missing, found = reply.list(), {}
  if not selection.ids then return missing end
  walk.each(request, selection, function(message)
    found[message.id], found[message.letterId or message.id] = true, true
  end)
  for _, id in ipairs(selection.ids) do
    if not found[id] then missing[#missing + 1] = id end
  end
  return missing
end

--- Removes or retries the selected messages that are not in flight; a dry run only counts them.
---@param request moonbean.ApiRequest
---@param selection moonbean.Selection
---@param action "remove"|"retry"
---@param args { limit: number?, dryRun: boolean? }
---@return { count: number, dryRun: boolean, missing: string[], skipped: number? }
function walk.apply(request, selection, action, args)
  local missing = missing_ids(request, selection)
  local options = { action = action, limit = args.limit, dryRun = args.dryRun == true }
  return { count = walk.steps(request, selection, options, function() end), dryRun = options.dryRun, missing = missing }
end

return walk
