local system = require("spec.support.system")

--- The directory of a conda-forge package's programs, with a final slash. It is installed if need be.
return function(name, version)
  local result = system.run({ "scripts/conda-prefix", name, version }, { seconds = 900 })
  assert(result.status == 0, result.stderr)
  return result.stdout:match("[^\n]+") .. "/bin/"
end
