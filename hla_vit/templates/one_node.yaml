# accelerate launch --config_file launch/one_node.yaml -m hla_vit train --data PACK --out RUN
# Only the topology: precision, accumulation and ZeRO are train.* settings.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8 # the node's GPUs
