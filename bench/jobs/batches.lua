-- The orders job through onMessages, and with `outgoing`.
local trial = require("bench.trial")

local PLAIN = { "onMessage", trial.plain }

local function batched(config, load)
  local source = trial.listener({ config = config }):gsub("onMessage = function%(message, ctx%)(.*)end }$",
    "onMessages = function(messages, ctx) for _, message in ipairs(messages) do%1end end }")
  return trial.time_orders(trial.host({ listeners = { orders = source } }), "stomp", load)
end

local function row(label, name, config, load, must)
  return { label, trial.define(name, batched, config, load), against = PLAIN, must = must }
end

local function returning()
  local host = trial.orders_host({ config = { outgoing = "invoices" }, after = "return message.body" })
  local figures = trial.time_orders(host)
  trial.expect("forwarded", trial.size(trial.ORDERS), host:depth("invoices"))
  return figures
end

return {
  {
    name = "batches",
    title = "Orders in batches",
    row("`onMessages`, by default", "batches-of-100", {}, nil, 1),
    row("5,000 at a time", "batches-of-5000", { batchSize = 5000 }, nil, 1),
    row("1,000 groups", "batches-of-groups", {}, { groups = 1000 }),
    row("1,000 values of `batchKey`", "batches-by-key", { batchKey = "JMSXGroupID" }, { groups = 1000 }),
    { "`outgoing` to a second queue", trial.define("outgoing", returning), against = PLAIN },
  },
}
