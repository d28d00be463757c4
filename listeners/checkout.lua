-- Charges a card and then books the delivery. If the booking fails, the retry does not charge again.
-- Send `{"id": "c-1", "cents": 4200}` to `checkouts`, once the configuration has
--   listeners = { checkout = { settings = { gatewayUrl = "https://...", carrierUrl = "https://..." } } }
local json = require("moonbean.json")

---@param ctx moonbean.Context
local function post(ctx, url, key, body)
  -- A crash between the answer and the step's commit repeats the call, so the other side gets a key.
  local reply = ctx.http:request({ url = url, headers = { ["idempotency-key"] = key }, body = body, timeout = "10s" })
  if reply.status >= 300 then error(("%s answered %d"):format(url, reply.status)) end
  return json.decode(reply.body)
end

---@type moonbean.MessageListener
return {
  activationConfig = { destinationLookup = "checkouts", maxSession = 16 },

  migrations = {
    ["001_checkouts"] = "CREATE TABLE checkouts (id TEXT PRIMARY KEY, charge TEXT NOT NULL, parcel TEXT NOT NULL)",
  },

  onMessage = function(message, ctx)
    local order, urls = message:json(), ctx.settings
    if not (urls.gatewayUrl and urls.carrierUrl) then return ctx:reject("gatewayUrl and carrierUrl are not set") end
    if type(order) ~= "table" or type(order.id) ~= "string" then return ctx:reject("a checkout needs an id") end
    local charge = ctx:step("charge", function() return post(ctx, urls.gatewayUrl, order.id, order) end)
    local parcel = ctx:step("book", function() return post(ctx, urls.carrierUrl, order.id, order) end)
    ctx.db:exec("INSERT INTO checkouts VALUES (?, ?, ?) ON CONFLICT DO NOTHING", order.id, charge.id, parcel.id)
  end,
}
