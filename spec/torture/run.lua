-- ./dev torture [BUSTED ARGUMENT...]: the proofs at full size. TORTURE_SEED repeats a run's choices.
local uv = require("luv")

local seed = os.getenv("TORTURE_SEED") or tostring(os.time())
uv.os_setenv("TORTURE_SEED", seed)
uv.os_setenv("TORTURE_LONG", "1")
print("TORTURE_SEED=" .. seed)

table.insert(arg, "--ignore-lua")
for _, name in ipairs({ "crash", "power_loss", "full_disk", "dedup_store", "outside_writer", "soak" }) do
  table.insert(arg, ("spec/%s_spec.lua"):format(name))
end
require("busted.runner")({ standalone = false })
