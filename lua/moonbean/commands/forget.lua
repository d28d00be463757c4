local remote = require("moonbean.cli.remote")
local terminal = require("moonbean.cli.terminal")

local function show(reply)
  terminal.print("forgot %s and its %s", reply.listener, terminal.count(reply.onceKeys, "once key"))
  if reply.subscription then
    terminal.print("its subscription stays; moonbean unsubscribe %s deletes that", reply.subscription)
  end
end

---@type moonbean.Command
return {
  summary = "Drop the once keys and the pause of a listener that is gone.",
  description = [[
No later listener is then taken for that one. No message is deleted. Reload afterwards, if a listener
has been refused on its account.]],
  arguments = { "LISTENER" },
  options = remote.options(),
  run = function(options, arguments)
    local host = remote.open(options)
    host:show(host:call("forget", { listener = arguments[1] }), show)
  end,
}
