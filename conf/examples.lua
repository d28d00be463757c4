-- A configuration for the example listeners. From the checkout:
--   STRIPE_WEBHOOK_SECRET=whsec_... moonbean run --conf conf/examples.lua
-- docs/deployment.md shows how to post a signed event, and moonbean.lua explains every key.
local secret = os.getenv("STRIPE_WEBHOOK_SECRET") or ""

return {
  listenersDirectory = "../listeners",
  -- Without a secret, the path and its port stay closed.
  webhooks = secret == "" and {} or {
    ["/stripe"] = { destination = "stripe", verify = "stripe", secret = secret },
  },
  listeners = {
    payment_saga = { settings = { timeout = "15m" } },
  },
}
