-- ./dev torture [NAME...] [BUSTED OPTION...]: the proofs at full size. A name is a proof's, or `first` or
-- `second` for one of two halves that can run side by side. TORTURE_SEED repeats a run's choices.
local uv = require("luv")

local PROOFS = {
  { "crash", "first" },
  { "power_loss", "first" },
  { "full_disk", "first" },
  { "outside_writer", "second" },
  { "dedup_store", "second", "store/" },
  { "mixture", "second" },
  { "adapter_proofs", "second", "heavy/" },
  { "cluster", "first" },
  { "cluster_brokers", "second", "heavy/" },
  { "upgrade", "second", "heavy/" },
  { "limits", "second" },
  { "soak", "second" },
}

local function chosen_files(name)
  local files, names = {}, {}
  for index, proof in ipairs(PROOFS) do
    names[index] = proof[1]
    if not name or name == proof[1] or name == proof[2] then
      files[#files + 1] = ("spec/%s%s_spec.lua"):format(proof[3] or "torture/", proof[1])
    end
  end
  if files[1] then return files end
  io.stderr:write(("there is no proof '%s'; choose among first, second, %s\n"):format(name, table.concat(names, ", ")))
  os.exit(2)
end

local files = {}
repeat
  local chosen = chosen_files(arg[1] and not arg[1]:find("^%-") and table.remove(arg, 1) or nil)
  table.move(chosen, 1, #chosen, #files + 1, files)
until not arg[1] or arg[1]:find("^%-")
table.insert(arg, "--ignore-lua")
table.move(files, 1, #files, #arg + 1, arg)

local seed = os.getenv("TORTURE_SEED") or tostring(os.time())
uv.os_setenv("TORTURE_SEED", seed)
uv.os_setenv("TORTURE_LONG", "1")
print("TORTURE_SEED=" .. seed)
require("busted.runner")({ standalone = false })
