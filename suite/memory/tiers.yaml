smoke:
- test_log_reader.py::test_caches_add_up_and_a_compute_buffer_is_replaced
- test_log_reader.py::test_a_dry_run_is_no_load
- test_planner_properties.py::test_unified_memory_is_one_pool
- test_planner_properties.py::test_a_plan_fits_and_more_memory_never_gives_a_worse_one[llama-3.1-8b]
- test_postures.py::test_experts_spill_only_into_ram_that_is_there
- test_recorded.py::test_fixture[h100/gemma-3-4b-04]
- test_recorded.py::test_fixture[h100/llama-3.1-8b-21]
- test_recorded.py::test_fixture[h100/qwen3.8-27b-08]
- test_recorded.py::test_fixture[h100/qwen3.8-flash-next-23]
