local testing = require("moonbean.testing")

describe("the cache invalidation listener", function()
  local host

  before_each(function()
    host = testing.start("cache_invalidation")
    host:exec("INSERT INTO page_cache VALUES ('/a', 'A-1', ''), ('/fr/a', 'A-1', ''), ('/b', 'B-2', '')")
  end)

  it("drops the pages of a product that has changed", function()
    host:send("/topic/catalog.price.changed", { sku = "A-1" })
    assert.same({ { path = "/b" } }, host:query("SELECT path FROM page_cache"))
  end)

  it("ignores drafts and other topics", function()
    host:send("/topic/catalog.price.changed", { sku = "A-1" }, { properties = { draft = true } })
    host:send("/topic/stock.changed", { sku = "A-1" })
    assert.equal(3, host:value("SELECT count(*) FROM page_cache"))
  end)
end)
