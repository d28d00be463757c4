-- Drops a product's pages from the cache that a web application keeps in this database.
-- Publish `{"sku": "A-1"}` to /topic/catalog.price.changed, or to any other catalog topic.

---@type moonbean.MessageListener
return {
  activationConfig = {
    destinationLookup = "/topic/catalog.#",
    -- A draft changes no page. Without IS NULL, a message with no `draft` would not be selected.
    messageSelector = "draft IS NULL OR NOT draft",
    -- A cache needs no backlog: whatever was missed, onStart empties it.
    subscriptionDurability = "NonDurable",
    maxSession = 1,
  },

  migrations = {
    ["001_page_cache"] = [[
      CREATE TABLE page_cache (path TEXT PRIMARY KEY, sku TEXT NOT NULL, html TEXT NOT NULL);
      CREATE INDEX page_cache_sku ON page_cache (sku);
    ]],
  },

  onStart = function(ctx)
    ctx.db:exec("DELETE FROM page_cache")
  end,

  onMessage = function(message, ctx)
    local change = message:json()
    if type(change) ~= "table" or type(change.sku) ~= "string" then return ctx:reject("a change needs a sku") end
    ctx.db:exec("DELETE FROM page_cache WHERE sku = ?", change.sku)
  end,
}
