-- The proofs run small and with a fixed seed under `./dev test`, and large under `./dev torture`.
local scale = {}

scale.long = os.getenv("TORTURE_LONG") ~= nil
scale.seed = tonumber(os.getenv("TORTURE_SEED")) or 1

function scale.pick(quick, long)
  return scale.long and long or quick
end

--- A whole number, with commas.
function scale.figure(number)
  return (("%d"):format(number):reverse():gsub("%d%d%d", "%0,"):gsub(",$", ""):reverse())
end

--- Prints a row for docs/guarantees.md, in a long run.
function scale.report(format, ...)
  if scale.long then print(("\n" .. format):format(...)) end
end

return scale
