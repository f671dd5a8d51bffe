IDLE_RUNTIME=600<<20
def scratch(*a): return 0
def compute_allowance(m,l,a): return 0
