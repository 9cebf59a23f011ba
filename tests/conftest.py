import os

import jax

jax.config.update("jax_num_cpu_devices", 2)

# Tiny programs spend their time compiling, and these halve it. XLA_FLAGS= turns them off.
if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    if jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
