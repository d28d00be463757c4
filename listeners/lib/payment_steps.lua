-- A payment's steps, by message type. Each change of state commits with the messages that it sends.
--
--   start -> pending -> paid
--                    -> declined
--                    -> expired -> refunded, if the charge comes after all

---@type table<string, fun(payment: table, ctx: moonbean.Context)>
local steps = {}

--- Changes the state and announces it, unless the payment has moved on.
---@param ctx moonbean.Context
---@param id string
---@param from string
---@param to string
---@return boolean moved
local function move(ctx, id, from, to)
  local moved = ctx.db:exec("UPDATE payments SET state = ? WHERE id = ? AND state = ?", to, id, from) == 1
  if moved then ctx:send("/topic/payments." .. to, { id = id }) end
  return moved
end

function steps.start(payment, ctx)
  if type(payment.cents) ~= "number" or payment.cents < 1 or payment.cents % 1 ~= 0 then
    return ctx:reject("a payment needs a whole number of cents")
  end
  local sql = "INSERT INTO payments VALUES (?, ?, 'pending') ON CONFLICT (id) DO NOTHING"
  if ctx.db:exec(sql, payment.id, payment.cents) == 0 then return end
  ctx:send("gateway.charges", payment, { replyTo = "payments", correlationId = payment.id })
  -- The timer is a message to ourselves, so it survives a restart.
  ctx:send("payments", { id = payment.id }, { type = "timeout", deliveryDelay = ctx.settings.timeout or "15m" })
end

function steps.charged(payment, ctx)
  if not ctx.db:value("SELECT 1 FROM payments WHERE id = ? AND state <> 'declined'", payment.id) then
    return ctx:reject("the gateway charged for a payment that is unknown or was declined")
  end
  if not move(ctx, payment.id, "pending", "paid") and move(ctx, payment.id, "expired", "refunded") then
    ctx:send("gateway.refunds", { id = payment.id })
  end
end

function steps.declined(payment, ctx)
  move(ctx, payment.id, "pending", "declined")
end

function steps.timeout(payment, ctx)
  move(ctx, payment.id, "pending", "expired")
end

return steps
