-- Another host and a directory, with as much as most specs need of a broker in common.lua.
local Host = require("spec.support.host")
local system = require("spec.support.system")

local stand_ins = {}

function stand_ins.stomp()
  local host = Host.new()
  return {
    connection = { adapter = "stomp", url = host.stomp_url },
    start = function() host:restart() end,
    create = function() end,
    publish = function(_, name, messages)
      for index, message in ipairs(messages) do
        messages[index] = { name, unpack(message) }
      end
      host:send_all(messages)
    end,
  }
end

function stand_ins.files()
  local path = system.temporary_directory()
  return {
    connection = { adapter = "files", directory = path },
    start = function() end,
    create = function(_, name) system.make_directory(path .. "/" .. name) end,
    publish = function(_, name, messages)
      for _, message in ipairs(messages) do
        assert(os.rename(system.write(path .. "/new", message[1]), ("%s/%s/%s"):format(path, name, message[1])))
      end
    end,
  }
end

return stand_ins
