local Browser = require("spec.support.browser")
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local listeners = require("spec.support.listeners")

describe("the console of a host with no listeners", function()
  it("sends to, browses and retries the queues in PostgreSQL", function()
    local db, browser = Postgres.start():database():install(), Browser.open()
    local config = { connections = { shop = db.connection } }
    local worker = Host.start({ config = config, listeners = { orders = listeners.script(
      { connectionFactoryLookup = "shop", dataSourceLookup = "shop", destinationLookup = "orders" },
      [[if not io.open("mended") then return ctx:reject("out of stock") end
        ctx:send("shipping", message.body, { connection = "shop" })]]) } })
    browser:visit(Host.start({ config = config }).http_url)
    browser:await("shop:/queue/orders")

    browser:click("Send")
    browser:await("Send a message")
    browser:type("destination", "orders")
    browser:type("body", "one parcel")
    browser:run([[document.querySelector("[name=connection]").value = "shop"]])
    browser:click("Send", "//form")
    browser:await("Sent it to shop.")

    worker:eventually(function() return worker:json({ "dlq", "list" }).count == 1 end)
    worker:write("mended", "")
    browser:click("Dead letters")
    browser:await("out of stock")
    browser:click("Retry", "//*[@class='group']")
    browser:await("Retried 1 dead letter.")

    browser:click("Overview")
    browser:await("shop:/queue/shipping")
    browser:click("shop:/queue/shipping")
    browser:await("one parcel")
    assert.same({}, browser:complaints())
  end)
end)
