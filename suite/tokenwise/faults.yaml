reached_by:
  kernels/tokenwise/: [tokenwise]
faults: []
