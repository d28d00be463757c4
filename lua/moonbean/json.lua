-- JSON that loses nothing. lua/moonbean/native/json.lua describes it.
return require("moonbean.native.json")
