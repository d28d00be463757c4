-- Writes the C file that carries lua/, console/, the PostgreSQL schema and the list of C bindings.
-- Usage: luajit embed.lua OUTPUT FILE...
local out = assert(io.open(arg[1], "w"))
local files, bindings, schema = {}, {}, {}

out:write('#include "postgres/schema_files.h"\n#include "runtime/embedded.h"\n')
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
    local version = path:match("^host/postgres/schema/(%d+)/")
    if version then
      schema[#schema + 1] = ('{%s, "%s"},\n'):format(version, escaped)
    else
      files[#files + 1] = ('{"%s", {"%s", %d}},\n'):format((path:gsub("^lua/", "")), escaped, #content)
    end
  end
end
out:write("const embedded_file embedded_files[] = {\n", table.concat(files), "{0}};\n")
out:write("const luaL_Reg embedded_bindings[] = {\n", table.concat(bindings), "{0}};\n")
out:write("const pg_schema_file pg_schema_files[] = {\n", table.concat(schema), "{0}};\n")
assert(out:close())
