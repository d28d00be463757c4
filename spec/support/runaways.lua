-- Handlers' code that does not end by itself, by kind.
local runaways = {}

local SPIN = "local function spin() while true do end end; "
local FFI = [[local ffi = require("ffi")
  ffi.cdef("int poll(void *, long, int); int pthread_spin_lock(int *);") ]]

runaways.stoppable = {
  ["a compiled loop"] = SPIN .. "while true do pcall(spin) end",
  ["a coroutine"] = SPIN .. "while true do coroutine.resume(coroutine.create(spin)) end",
  ["an error handler"] = SPIN .. "xpcall(spin, spin)",
  ["a finalizer"] = SPIN .. "getmetatable(newproxy(true)).__gc = spin; collectgarbage()",
  ["a pattern"] = "while true do pcall(string.find, ('a'):rep(60), ('a*'):rep(30) .. 'b') end",
  ["a plain search"] = [[local text, wanted = ("a"):rep(4e6), ("a"):rep(2e6) .. "b"
    while not text:find(wanted, 1, true) do text, wanted = text .. "a", "a" .. wanted end]],
  ["a sort"] = "local t, s = {}, ('a'):rep(1e6); for i = 1, 1e6 do t[i] = s end; table.sort(t)",
  ["a system call"] = FFI .. "ffi.C.poll(nil, 0, -1)",
}

--- It waits in `system`, which no signal ends, for as long as the file `stuck` is there.
runaways.blocked = "os.execute('while [ -e stuck ]; do sleep 0.2; done')"

--- A loop in a C function that is not the C library's.
runaways.spinning = [[local ffi = require("ffi")
  ffi.cdef("void *mmap(void *, size_t, int, int, int, long);")
  local code = ffi.C.mmap(nil, 4096, 7, 0x22, -1, 0)
  ffi.copy(code, ffi.arch == "arm64" and "\0\0\0\20" or "\235\254")
  ffi.cast("void (*)(void)", code)()]]

runaways.spinning_in_libc = FFI .. [[local lock = ffi.new("int[1]", ffi.arch == "arm64" and 1 or 0)
  ffi.C.pthread_spin_lock(lock)]]

return runaways
