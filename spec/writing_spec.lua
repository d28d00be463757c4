local Host = require("spec.support.host")
local system = require("spec.support.system")

describe("writing a listener", function()
  local host

  before_each(function()
    host = Host.new()
    system.remove(host.listeners_dir)
  end)

  it("starts with one that passes its spec and the check, and handles a message", function()
    assert.equal(0, host:command({ "new", "web-orders" }).status)
    assert.matches("2 successes / 0 failures / 0 errors", host:command({ "test" }).stdout)
    assert.equal(0, host:command({ "check" }).status)
    host:restart()
    assert.equal(0, host:command({ "send", "web-orders", "hello" }).status)
    host:eventually(function() return host:value("SELECT body FROM received_web_orders") == "hello" end)
  end)

  it("sets up the editor, and keeps settings that are there", function()
    host:command({ "new", "first" })
    assert.matches("listeners/.moonbean", system.read(host.dir .. "/.luarc.json"), 1, true)
    assert.matches("@class moonbean.Context", system.read(host.listeners_dir .. "/.moonbean/annotations.lua"), 1, true)
    host:write(".luarc.json", "{}")
    assert.equal(0, host:command({ "new", "second" }).status)
    assert.equal("{}", system.read(host.dir .. "/.luarc.json"))
  end)

  it("overwrites nothing, and refuses a name that cannot work", function()
    host:write("listeners/mine_spec.lua", "-- mine")
    local result = host:command({ "new", "mine" })
    assert.equal(1, result.status)
    assert.matches("mine_spec.lua exists already", result.stderr)
    assert.equal("-- mine", system.read(host.listeners_dir .. "/mine_spec.lua"))
    for _, name in ipairs({ "../up", "two words", "a_spec", 'q"uote', ".hidden" }) do
      assert.equal(2, host:command({ "new", name }).status, name)
    end
  end)

  it("fails the run for a failing spec, and shows why the handler failed", function()
    host:command({ "new", "first" })
    local path = host.listeners_dir .. "/first.lua"
    system.write(path, (system.read(path):gsub("INSERT INTO received_first", "INSERT INTO nowhere")))
    local result = host:command({ "test" })
    assert.equal(1, result.status)
    assert.matches("1 success / 1 failure", result.stdout)
    assert.matches("first last failed with: .*no such table: nowhere", result.stderr)
    assert.matches("1 success / 0 failures", host:command({ "test", "--filter", "rejects" }).stdout)
  end)

  it("lets a spec require lib/, in a listeners directory of any name", function()
    host:write("elsewhere/lib/tax.lua", "return { rate = 20 }")
    host:write("elsewhere/lib/tax_spec.lua", 'it("is 20", function() assert.equal(20, require("tax").rate) end)')
    local result = host:command({ "test", "--listeners", "elsewhere" })
    assert.equal(0, result.status, result.stdout .. result.stderr)
  end)

  it("says what to do when there is nothing to test", function()
    local result = host:command({ "test" })
    assert.equal(1, result.status)
    assert.matches("moonbean new NAME", result.stderr)
  end)
end)
