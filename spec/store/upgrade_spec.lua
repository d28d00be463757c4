local Host = require("spec.support.host")
local program = require("spec.support.program")
local recorder = require("spec.support.recorder")
local shop = require("spec.store.upgrade.shop")
local system = require("spec.support.system")

local COLUMNS = [[SELECT s.name || ': ' || coalesce(c.name || ' ' || c.type || ' ' || c.pk, s.type)
  FROM sqlite_schema AS s LEFT JOIN pragma_table_info(s.name) AS c
  WHERE s.name GLOB 'moonbean_*' ORDER BY s.name, c.cid]]

describe("a database of format 1", function()
  local host

  before_each(function()
    host = shop.host()
    host:query(system.read("spec/store/upgrade/format_1.sql"))
  end)

  it("opens whole, and is upgraded once", function()
    host:restart():restart()
    assert.equal(1, select(2, host:log():gsub("is upgraded to format 2", "")))
    shop.verify(host)
  end)

  it("ends up with the tables of a new one", function()
    host:restart():query("DROP VIEW broken")
    assert.same(Host.start():column(COLUMNS), host:column(COLUMNS))
    assert.equal(2, host:value("SELECT version FROM moonbean_format"))
  end)

  it("knows the once keys that were made of 64-bit integers with their suffixes", function()
    for _, key in ipairs({ "BILL-9007199254740993LL", "18446744073709551615ULL/-9007199254740994LL", "A1LL" }) do
      host:query(("INSERT INTO moonbean_once VALUES ('pay', CAST('%s' AS BLOB), NULL)"):format(key))
    end
    host:restart()
    for _, key in ipairs({ "BILL-9007199254740993", "18446744073709551615/-9007199254740994", "A1LL", "A1" }) do
      host:send("pay", key)
    end
    recorder.await_status(host, "pay", { depth = 0 })
    assert.same({ "p1", "A1" }, host:column("SELECT id FROM paid"))
  end)

  it("is left as it is by `moonbean check`", function()
    local before = system.read(host.db)
    program.output(host:command({ "check", "--conf", "moonbean.lua", "--db", host.db }))
    assert.is_true(before == system.read(host.db))
  end)

  it("has what was damaged in it set aside", function()
    host:query([[UPDATE moonbean_segments SET messages = substr(messages, 1, length(messages) - 8)
      WHERE instr(messages, CAST('urgent' AS BLOB))]])
    recorder.api(host:restart(), "resume", { listener = "orders" })
    recorder.await_status(host, "orders", { depth = 1, damaged = 1, acknowledged = 71 })
    assert.equal(1, host:depth("DLQ.moonbean_damaged"))
  end)
end)
