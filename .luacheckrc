std = "luajit"
max_line_length = 120
self = false
exclude_files = { "build*/" }

files["**/*_spec.lua"] = { std = "+busted" }
files["spec/support/"] = { std = "+busted" }
-- Declarations for editors name their arguments and use none of them.
files["lua/moonbean/native/"] = { unused_args = false }
