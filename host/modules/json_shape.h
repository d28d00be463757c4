// What a Lua table cannot say by itself is kept in its metatable. Most objects need none.
#pragma once

// In the registry: the metatable of every table that is known to be an array.
#define JSON_ARRAY_METATABLE "moonbean.json.array"
// In an object's own metatable: the set of its members that were null.
#define JSON_NULLS_FIELD "__nulls"
// In an object's or an array's own metatable: the set of its keys whose numbers were read as text.
#define JSON_DECIMALS_FIELD "__decimals"
// In an array's own metatable, which takes the place of the shared one.
#define JSON_ARRAY_FIELD "__array"
// In the registry: the metatable of json.decimal's userdata, which holds a number's text.
#define JSON_DECIMAL_METATABLE "moonbean.json.decimal"
// Stack slots that one level of nesting may use.
#define JSON_STACK_SLOTS 10
