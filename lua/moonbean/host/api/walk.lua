-- Walks through queues in the broker's bounded steps, so that no request holds up deliveries.
local broker = require("moonbean.native.broker")
local crypto = require("moonbean.crypto")
local json = require("moonbean.json")
local reply = require("moonbean.host.api.reply")
local shared = require("moonbean.host.api.shared")

local walk = {}

local PAGE_MESSAGES = 100
local PAGE_BYTES = 4 * 1024 * 1024

--- Which messages a request is about.
---@class moonbean.Selection
---@field places moonbean.Place[] the local store's first, and in order of connection and of queue
---@field selector string?
---@field ids string[]?

---@class moonbean.WalkOptions
---@field action "browse"|"remove"|"retry"
---@field limit number? the most messages to match in all
---@field dryRun boolean?
---@field bodyLimit number?
---@field start moonbean.Bookmark?

--- Where a walk goes on. Keys sort as a selection's places do.
---@alias moonbean.Bookmark { key: string, cursor: string? }

---@param place moonbean.Place
---@return string
local function key_of(place)
  return place.connection and ("~%s %s"):format(place.connection, place.queue) or place.queue
end

--- Calls `visit` with each step until that returns true or the limit is reached.
--- Returns how many messages matched, and where a later walk would go on, if any are left.
---@param request moonbean.ApiRequest
---@param selection moonbean.Selection
---@param options moonbean.WalkOptions
---@param visit fun(messages: moonbean.StoredMessage[], place: moonbean.Place): boolean?
---@return number, moonbean.Bookmark?
function walk.steps(request, selection, options, visit)
  local count, enough, start = 0, false, options.start or { key = "" }
  for _, place in ipairs(selection.places) do
    local key, check = key_of(place), place.connection and shared.check or reply.check
    local cursor = key == start.key and start.cursor or nil
    local more = key >= start.key
    while more do
      if enough then return count, { key = key, cursor = cursor } end
      if request.stopping() then
        reply.refuse("unavailable", "the host is stopping; this had reached %d messages", count)
      end
      local step = check(broker.walk(request.broker, {
        queue = place.queue,
        connection = place.connection,
        action = options.action,
        selector = selection.selector,
        ids = selection.ids,
        limit = options.limit and options.limit - count,
        dryRun = options.dryRun,
        bodyLimit = options.bodyLimit,
        cursor = cursor,
      }))
      count, cursor = count + step.count, step.cursor
      enough = visit(step.messages or {}, place) or count == options.limit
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
---@param place moonbean.Place
---@return number
local function present(message, place)
  local size, text = 400 + #message.body, body_text(message)
  message.queue, message.connection = place.queue, place.connection
  message.body, message.bodyBase64 = text, not text and crypto.base64(message.body) or nil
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
---@return moonbean.Bookmark?
local function read_cursor(cursor)
  if not cursor then return nil end
  local key, rest = (crypto.fromHex(cursor) or ""):match("^([/~][^\n]+)\n(.*)$")
  if not key then reply.refuse("invalid", "cursor: expected one from an earlier reply") end
  return { key = key, cursor = rest ~= "" and rest or nil }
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
  }, function(messages, place)
    for _, message in ipairs(messages) do
      size = size + present(message, place)
      page[#page + 1] = message
    end
    return size >= PAGE_BYTES
  end)
  return { messages = page, cursor = rest and crypto.hex(rest.key .. "\n" .. (rest.cursor or "")) }
end

--- Calls `visit` with each selected message, less its body.
---@param request moonbean.ApiRequest
---@param selection moonbean.Selection
---@param visit fun(message: moonbean.StoredMessage, place: moonbean.Place)
function walk.each(request, selection, visit)
  walk.steps(request, selection, { action = "browse", bodyLimit = 0 }, function(messages, place)
    for _, message in ipairs(messages) do
      visit(message, place)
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
