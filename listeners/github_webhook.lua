-- Verifies GitHub's webhooks, and publishes each to /topic/github.EVENT. The host can do the first
-- itself, with verify = "github"; this shows how a listener verifies any sender. In the configuration:
--   webhooks = { ["/github"] = "github-webhooks" },
--   listeners = { github_webhook = { settings = { secret = os.getenv("GITHUB_WEBHOOK_SECRET") } } },
local crypto = require("moonbean.crypto")

---@type moonbean.MessageListener
return {
  activationConfig = { destinationLookup = "github-webhooks" },

  onMessage = function(message, ctx)
    local secret = ctx.settings.secret
    if not secret or secret == "" then error("listeners.github_webhook.settings.secret is not set") end

    local signature = "sha256=" .. crypto.hex(crypto.hmac(secret, message.body))
    if not crypto.equal(signature, tostring(message.properties["x-hub-signature-256"])) then
      return ctx:reject("the signature does not match")
    end
    local event = tostring(message.properties["x-github-event"] or "")
    if not event:find("^[%w_]+$") then return ctx:reject("x-github-event is not an event's name") end

    -- Only the body is signed, so a replay is known by its signature and not by its delivery id.
    if ctx:once(signature, "720h") then
      ctx:send("/topic/github." .. event, message.body, { contentType = message.contentType })
    end
  end,
}
