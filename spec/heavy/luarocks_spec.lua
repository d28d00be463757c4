local Host = require("spec.support.host")
local program = require("spec.support.program")
local system = require("spec.support.system")

describe("a rock that LuaRocks installs as the manual says", function()
  it("is loaded, with its Lua and its C", function()
    local host = Host.new({
      listeners = { seen = program.recorder("ask", { tag = 'require("tax").of(200)' }) },
      files = {
        ["tax-1-1.rockspec"] = [[package = "tax" version = "1-1" source = { url = "." }
          build = { type = "builtin", modules = { tax = "tax.lua", ["tax.rate"] = "rate.c" } }]],
        ["tax.lua"] = [[return { of = function(amount) return amount * require("tax.rate") .. " EUR" end }]],
        ["rate.c"] = "#include <lua.h>\nint luaopen_tax_rate(lua_State *L) { lua_pushnumber(L, 0.25); return 1; }",
      },
    })
    local command = assert(system.read("docs/modules.md"):match("\n(luarocks [^\n]*) install "))
    program.output(system.run({ "sh", "-c", command .. " make" }, { cwd = host.dir, seconds = 120 }))
    assert.equal("50 EUR", program.probe(host:restart(), "ask"))
  end)
end)
