add_executable(key-table-model key_table.c)
target_link_libraries(key-table-model PRIVATE host)
add_dependencies(test-tools key-table-model)
