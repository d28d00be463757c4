add_executable(record-properties properties.c)
target_link_libraries(record-properties PRIVATE host)
add_dependencies(test-tools record-properties)
