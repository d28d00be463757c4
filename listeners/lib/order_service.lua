-- What an order does, whichever listener brings it.
--
-- Moonbean applies each message to the database once. A producer can still say the same thing in
-- two messages, and an e-mail cannot be rolled back, so three kinds of idempotency are shown here.
local service = {}

service.migrations = {
  ["001_orders"] = [[
    CREATE TABLE orders (
      id INTEGER PRIMARY KEY,
      customer TEXT NOT NULL,
      amount REAL NOT NULL,
      status TEXT NOT NULL DEFAULT 'placed'
    );
    CREATE TABLE order_confirmations (
      order_id INTEGER PRIMARY KEY REFERENCES orders,
      sent INTEGER NOT NULL DEFAULT 0
    );
  ]],
}

--- Why the order can never be processed, if so.
---@param order any
---@return string?
function service.check(order)
  if type(order) ~= "table" then return "an order is a JSON object" end
  -- An id beyond 2^53 is a 64-bit integer, whose type is cdata.
  local whole = type(order.id) == "cdata" or type(order.id) == "number" and order.id % 1 == 0
  if not whole then return "an order needs a whole number as its id" end
  if order.cancelled == true then return nil end
  if type(order.customer) ~= "string" then return "an order needs a customer" end
  if type(order.amount) ~= "number" or order.amount <= 0 then return "an order needs a positive amount" end
  return nil
end

-- 1. Setting a status does no harm when it is done twice.
---@param order table
---@param ctx moonbean.Context
local function cancel(order, ctx)
  if ctx.db:exec("UPDATE orders SET status = 'cancelled' WHERE id = ?", order.id) == 0 then
    error("the cancelled order has not arrived yet") -- rolls back, and comes again after a delay
  end
end

-- 2. A unique business key turns a duplicate into nothing. Where no table has one, use ctx:once(key).
---@param order table
---@param ctx moonbean.Context
local function place(order, ctx)
  local added = ctx.db:exec(
    "INSERT INTO orders (id, customer, amount) VALUES (?, ?, ?) ON CONFLICT (id) DO NOTHING",
    order.id, order.customer, order.amount)
  if added == 0 then return end
  -- 3. The intent to send an e-mail commits with the order, and another listener carries it out.
  ctx.db:exec("INSERT INTO order_confirmations (order_id) VALUES (?)", order.id)
  ctx:send("order-confirmations", { id = order.id })
  ctx:send("/topic/orders.placed", order)
end

---@param order table one that `check` has passed
---@param ctx moonbean.Context
function service.process(order, ctx)
  if order.cancelled == true then cancel(order, ctx) else place(order, ctx) end
end

--- Sends an order's confirmation, unless the record says that it has gone.
---@param id integer
---@param ctx moonbean.Context
---@param send fun(order: table) raises if it fails
function service.confirm(id, ctx, send)
  -- `peek` does not take the database's writer, so other listeners go on while `send` blocks.
  local order = ctx.db:peek([[
    SELECT id, customer, amount FROM orders JOIN order_confirmations ON order_id = id
    WHERE id = ? AND NOT sent]], id)[1]
  if not order then return end
  send(order)
  ctx.db:exec("UPDATE order_confirmations SET sent = 1 WHERE order_id = ?", id)
end

return service
