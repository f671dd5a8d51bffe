slow:
- test_compile.py::test_kernels_fit[*-sm121]
- test_compile.py::test_kernels_fit[*-sm90]
- test_compile.py::test_kernels_fit[*-cdna4]
- test_compile.py::test_kernels_fit[*-cdna3]
