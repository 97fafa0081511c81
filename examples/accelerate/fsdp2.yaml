# One node. The GPUs share the weights, the gradients and the optimiser's state. The recipe decides the precision.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 8
fsdp_config:
  # What is wrapped is left to the trainer.
  fsdp_version: 2
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
