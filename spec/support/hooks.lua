-- Ends what a spec started: after the test, or after the block whose `setup` started it.
local busted = require("busted")
local system = require("spec.support.system")

busted.before_each(system.begin_scope)
busted.after_each(system.end_scope)

for _, block in ipairs({ "file", "describe" }) do
  busted.subscribe({ block, "start" }, function()
    system.begin_scope()
    return nil, true
  end)
  busted.subscribe({ block, "end" }, function(element, parent)
    local ok, problem = pcall(system.end_scope)
    if not ok then
      busted.publish({ "error", block }, element, parent, problem, { traceback = "" })
    end
    return nil, true
  end)
end
