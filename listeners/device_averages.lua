-- Publishes each device's average for each minute, again if a reading comes late, and raises an alarm
-- when a device falls silent. Send `{"device": "d-1", "at": 1767225600000, "value": 21.5}` to `readings`.
local MINUTE = 60000
local GRACE, TOO_LATE, SILENCE = 10000, 60 * MINUTE, 5 * MINUTE

---@param message moonbean.Message
---@param ctx moonbean.Context
local function record(reading, message, ctx)
  local device, at, value = reading.device, tonumber(reading.at), tonumber(reading.value)
  if type(device) ~= "string" or not at or not value then return ctx:reject("a reading needs device, at and value") end
  if math.abs(message.timestamp - at) > TOO_LATE then return ctx:reject("the reading is over an hour out") end
  local minute = at - at % MINUTE
  ctx.db:exec([[INSERT INTO device_minutes VALUES (?, ?, ?, 1) ON CONFLICT (device, minute)
    DO UPDATE SET total = device_minutes.total + excluded.total, count = device_minutes.count + 1]],
    device, minute, value)
  -- Both timers come back through this queue, behind any readings that wait there and would replace them.
  ctx:schedule(("minute/%d/%s"):format(minute, device), math.max(0, minute + MINUTE + GRACE - message.timestamp),
    "readings", { device = device, minute = minute }, { type = "minute" })
  ctx:schedule("silence/" .. device, SILENCE, "readings", { device = device, since = at }, { type = "silence" })
end

---@param message moonbean.Message
---@param ctx moonbean.Context
local function publish(due, message, ctx)
  local average = ctx.db:row([[SELECT device, minute, total / count AS average, count FROM device_minutes
    WHERE device = ? AND minute = ?]], due.device, due.minute)
  if average then ctx:send("/topic/devices.average", average) end
  ctx.db:exec("DELETE FROM device_minutes WHERE device = ? AND minute < ?",
    due.device, message.timestamp - 2 * TOO_LATE)
end

---@type moonbean.MessageListener
return {
  activationConfig = { destinationLookup = "readings" },

  migrations = {
    ["001_device_minutes"] = [[CREATE TABLE device_minutes (device TEXT, minute BIGINT,
      total DOUBLE PRECISION NOT NULL, count INTEGER NOT NULL, PRIMARY KEY (device, minute))]],
  },

  onMessage = function(message, ctx)
    local body = message:json()
    if type(body) ~= "table" then return ctx:reject("a reading is a JSON object") end
    if message.type == "silence" then return ctx:send("/topic/devices.silent", body) end
    if message.type == "minute" then return publish(body, message, ctx) end
    record(body, message, ctx)
  end,
}
