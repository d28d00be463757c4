pkg_check_modules(MOCK_KAFKA IMPORTED_TARGET rdkafka)
if(MOCK_KAFKA_FOUND)
  add_executable(mock-kafka mock_kafka.c)
  target_link_libraries(mock-kafka PRIVATE PkgConfig::MOCK_KAFKA)
  add_dependencies(test-tools mock-kafka)
endif()

# Preloaded into the real executable, so it is built without sanitizers whatever that has.
add_library(swap_on_move MODULE swap_on_move.c)
target_compile_options(swap_on_move PRIVATE -fno-sanitize=all)
set_target_properties(swap_on_move PROPERTIES LINK_OPTIONS "")
add_dependencies(test-tools swap_on_move)
