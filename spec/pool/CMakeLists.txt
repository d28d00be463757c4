# Preloaded into the host, so it is built without sanitizers.
add_library(few_threads MODULE few_threads.c)
target_compile_options(few_threads PRIVATE -fno-sanitize=all)
set_target_properties(few_threads PROPERTIES LINK_OPTIONS "")
add_dependencies(test-tools few_threads)
