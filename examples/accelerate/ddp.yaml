# One node. Each GPU holds the whole model. The recipe decides the precision.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
