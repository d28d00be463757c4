-- Drives faulty_disk.c, which describes the faults.
local ffi = require("ffi")
local Host = require("spec.support.host")
local system = require("spec.support.system")
local uv = require("luv")

local disk = {}

local SECTOR = 512

disk.tools = Host.executable:match("^(.*)/") .. "/spec/torture"

--- A Host `wrapper` that loads a library into the host alone, with more NAME=value variables.
function disk.preload(library, ...)
  assert(uv.fs_stat(library))
  local sanitizer = (os.getenv("ASAN_OPTIONS") or "") .. ":verify_asan_link_order=0"
  return { "env", "LD_PRELOAD=" .. library, "ASAN_OPTIONS=" .. sanitizer, ... }
end

function disk.wrapper()
  return disk.preload(disk.tools .. "/libfaulty_disk.so")
end

--- `kind` is "read", "write", "commit", "sync" or "cut".
function disk.plan(host, kind, nth)
  assert(os.rename(host:write("disk.draft", tostring(nth)), host.dir .. "/disk." .. kind))
end

--- `state` is "full", "nowrite", "low", "nosync" or "unlucky". `program` is a host, or whatever else has a `dir`.
function disk.set(program, state, on)
  local path = program.dir .. "/disk." .. state
  if on then system.write(path, "") else os.remove(path) end
end

function disk.has_unsynced_writes(path)
  return (uv.fs_stat(path .. ".unsynced") or { size = 0 }).size > 0
end

local function unsynced_writes(path)
  local log, writes, at = system.read(path), {}, 9
  local function number(position)
    return tonumber(ffi.cast("const int64_t *", ffi.cast("const char *", log) + position - 1)[0])
  end
  while at <= #log and at <= 8 + number(1) do
    local offset, length = number(at), number(at + 8)
    writes[#writes + 1] = { offset = offset, old = log:sub(at + 16, at + 15 + length) }
    at = at + 16 + length
  end
  return writes
end

-- Takes each sector back through its versions, newest first, until one turns out to have survived.
local function undo(path, writes, survival)
  local file = io.open(path, "r+b")
  if not file then return end
  local size, survived = file:seek("end"), {}
  for index = #writes, 1, -1 do
    local offset, old = writes[index].offset, writes[index].old
    local finish = math.min(offset + #old, size)
    for sector = math.floor(offset / SECTOR), math.ceil(finish / SECTOR) - 1 do
      survived[sector] = survived[sector] or math.random() < survival
      local from, to = math.max(offset, sector * SECTOR), math.min(finish, (sector + 1) * SECTOR)
      if not survived[sector] and from < to then
        file:seek("set", from)
        file:write(old:sub(from - offset + 1, to - offset))
      end
    end
  end
  assert(file:close())
end

--- Leaves a dead host's files as a power cut would. Each unsynced sector reaches the disk with
--- probability `survival`. Returns how many writes were unsynced.
function disk.cut_power(host, survival)
  local count = 0
  for name in uv.fs_scandir_next, assert(uv.fs_scandir(host.dir)) do
    local path = host.dir .. "/" .. name
    if name:find("%.unsynced$") then
      local writes = unsynced_writes(path)
      undo(path:match("^(.*)%."), writes, survival)
      count = count + #writes
      assert(os.remove(path))
    end
  end
  os.remove(host.db .. "-shm")
  return count
end

--- A wrapper that gives the host a false wall clock, by libfaketime's variables.
function disk.fake_clock(...)
  local library = system.run({ "dpkg", "-L", "libfaketime" }).stdout:match("%S+/libfaketimeMT%.so%.1")
  return disk.preload(library, "FAKETIME_DONT_FAKE_MONOTONIC=1", "FAKETIME_FORCE_MONOTONIC_FIX=0", ...)
end

return disk
