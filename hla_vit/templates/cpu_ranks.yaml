# CUDA_VISIBLE_DEVICES= accelerate launch --config_file launch/cpu_ranks.yaml -m hla_vit train ...
# MULTI_GPU is Accelerate's name for starting several processes; its MULTI_CPU needs MPI.
# The ranks share the cores evenly unless OMP_NUM_THREADS says otherwise.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
