local Postgres = require("spec.support.postgres")
local behaviour = require("spec.postgres.behaviour")

describe("a listener on SQLite", function()
  behaviour(function() return nil end)
end)

describe("a listener on PostgreSQL #concurrent", function()
  behaviour(function() return Postgres.start():database().connection end)
end)
