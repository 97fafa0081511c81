# As fsdp2.yaml, on several nodes. Launch on each, with its --machine_rank and the first one's --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16  # Over all nodes.
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  # What is wrapped is left to the trainer.
  fsdp_version: 2
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
