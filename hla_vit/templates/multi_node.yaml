# On each node, with RANK counting from 0 and HOST the name of node 0:
#   accelerate launch --config_file launch/multi_node.yaml --machine_rank RANK --main_process_ip HOST \
#     -m hla_vit train --data PACK --out RUN
# RUN must be on a file system that all nodes share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16 # the GPUs of all nodes together
main_process_port: 29500
rdzv_backend: static
same_network: true
