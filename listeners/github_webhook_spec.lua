local testing = require("moonbean.testing")

describe("the GitHub webhook listener", function()
  local body = '{"ref":"refs/heads/main"}'
  local headers = {
    ["x-github-event"] = "push",
    -- From: openssl dgst -sha256 -hmac 'test secret'
    ["x-hub-signature-256"] = "sha256=4ec15b8bedcaebeb066110b0067b60a1534f0f5971770e3f0010060c29512211",
  }

  it("publishes a signed event once", function()
    local host = testing.start("github_webhook", { settings = { secret = "test secret" } })
    host:produce("github-webhooks", body, headers)
    host:produce("github-webhooks", body, headers)
    local events = host:messages("/topic/github.push")
    assert.equal(1, #events)
    assert.equal(body, events[1].body)
  end)

  it("rejects a changed body and a missing signature", function()
    local host = testing.start("github_webhook", { settings = { secret = "test secret" } })
    host:produce("github-webhooks", body .. " ", headers)
    host:produce("github-webhooks", body, { ["x-github-event"] = "push" })
    assert.equal(2, #host:deadLetters())
    assert.same({}, host:messages("/topic/github.push"))
  end)

  it("accepts nothing, and loses nothing, until it has a secret", function()
    local host = testing.start("github_webhook")
    host:produce("github-webhooks", body, headers)
    assert.equal("retrying", host:messages("github-webhooks")[1].state)
    assert.matches("secret is not set", host:listener("github_webhook").lastError)
  end)
end)
