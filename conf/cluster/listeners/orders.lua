-- Records each order once, on whichever host gets it. The table has no key, so a repeat would show.
---@type moonbean.MessageListener
return {
  activationConfig = {
    connectionFactoryLookup = "shop",
    destinationLookup = "orders",
    dataSourceLookup = "shop",
  },

  migrations = {
    ["001_orders"] = "CREATE TABLE orders (id bigint, cents bigint, host text)",
  },

  onMessage = function(message, ctx)
    local order = message:json()
    if not order.id then return ctx:reject("an order needs an id") end
    ctx.db:write("INSERT INTO orders VALUES (?, ?, ?)", order.id, order.cents, os.getenv("HOSTNAME"))
  end,
}
