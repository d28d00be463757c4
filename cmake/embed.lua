-- Writes the C file that carries lua/, console/ and the list of C bindings inside the executable.
-- Usage: luajit embed.lua OUTPUT FILE...
local out = assert(io.open(arg[1], "w"))
local files, bindings = {}, {}

out:write('#include "runtime/embedded.h"\n')
for index = 2, #arg do
  local path = arg[index]
  local binding = path:match("([%w_]+)_binding%.c$")
  if binding then
    out:write(("int luaopen_%s(lua_State *L);\n"):format(binding))
    bindings[#bindings + 1] = ('{"moonbean.native.%s", luaopen_%s},\n'):format(binding, binding)
  else
    local file = assert(io.open(path, "rb"))
    local content = file:read("*a")
    file:close()
    local escaped = content:gsub('[%c"\\?\128-\255]', function(byte)
      return ("\\%03o"):format(byte:byte())
    end)
    files[#files + 1] = ('{"%s", {"%s", %d}},\n'):format((path:gsub("^lua/", "")), escaped, #content)
  end
end
out:write("const embedded_file embedded_files[] = {\n", table.concat(files), "{0}};\n")
out:write("const luaL_Reg embedded_bindings[] = {\n", table.concat(bindings), "{0}};\n")
assert(out:close())
