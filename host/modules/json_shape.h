// What a Lua table cannot say by itself is kept in its metatable. Most objects need none.
#pragma once

// In the registry: the metatable of every table that is known to be an array.
#define JSON_ARRAY_METATABLE "moonbean.json.array"
// In an object's own metatable: the set of its members that were null.
#define JSON_NULLS_FIELD "__nulls"
// Stack slots that one level of nesting may use.
#define JSON_STACK_SLOTS 8
