-- E-mails the confirmations that orders.lua asks for. Until the configuration has
--   listeners = { order_confirmations = { settings = { mailerUrl = "https://..." } } }
-- it only logs them.
local json = require("moonbean.json")
local service = require("order_service")

---@param order table
---@param ctx moonbean.Context
local function mail(order, ctx)
  if not ctx.settings.mailerUrl then return ctx.log:info("no mailerUrl is set", { order = order.id }) end
  local reply = ctx.http:request({
    method = "POST",
    url = ctx.settings.mailerUrl,
    -- A crash just after this call repeats it, so the mailer gets a key to know it by.
    headers = { ["content-type"] = "application/json", ["idempotency-key"] = "order-" .. json.encode(order.id) },
    body = json.encode(order),
    timeout = "10s",
  })
  if reply.status == 429 then return ctx:snooze("1m") end
  if reply.status >= 300 then error("the mailer answered " .. reply.status) end
end

---@type moonbean.MessageListener
return {
  activationConfig = { destinationLookup = "order-confirmations", maxSession = 16 },

  migrations = service.migrations,

  onMessage = function(message, ctx)
    service.confirm(message:json().id, ctx, function(order) mail(order, ctx) end)
  end,
}
