local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")

describe("an id past 2^63", function()
  local ID = "18446744073709551615"
  local host

  setup(function()
    host = Host.start({ listeners = { probe = listeners.probe({ destinationLookup = "probe" }) } })
  end)

  local function try(how, code)
    return listeners[how](host, "probe", "local id = message:json().id " .. code, {}, '{"id": ' .. ID .. "}")
  end

  it("is refused by SQLite's statements, which name it and the cure", function()
    for _, code in ipairs({
      'ctx.db:value("SELECT ?", id)', 'ctx.db:exec("SELECT :id", { id = id })', 'ctx.db:peek("SELECT ?", id)',
    }) do
      assert.matches("below 2%^63.*store " .. ID .. " as text", (try("fail", code)))
    end
    assert.equal(ID, try("run", 'return ctx.db:value("SELECT ?", tostring(id))'))
  end)

  it("keeps all its digits as a key, a header or a field of the log", function()
    assert.same({ true, false, true }, try("run", "return { ctx:once(id), ctx:once(tostring(id)), ctx:once(id - 1) }"))
    try("run", 'ctx:send("out", "", { correlationId = id, groupId = id, dedupId = id }) ctx.log:info("a", { id = id })')
    local sent = listeners.await(host, "out", 1)[1]
    assert.same({ ID, ID }, { sent.correlationId, sent.groupId })
    host:await_log("id=" .. ID)
  end)

  it("keeps them as a property", function()
    try("run", 'ctx:send("kept", "", { properties = { id = id } })')
    assert.equal(ID, listeners.await(host, "kept", 1)[1].properties.id)
  end)
end)
