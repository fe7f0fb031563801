"""Compile every config of some ONNX files' layers for one GPU architecture, with no GPU. Prints JSON lines.

python -m tests.runtime.backends.fused.compile_kernels CAPABILITY FILE...
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from srdeploy.graph.uint8_io import use_uint8_io
from srdeploy.runtime.backends.fused.configs import list_configs
from tests.helpers import read_graph
from tests.runtime.backends.fused.graphs import list_launches


def describe_kernel(name, kernel):
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return {
        "name": name,
        "shared_bytes": kernel.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "mma_types": sorted(
            set(re.findall(r"mma(?:_async)?\.sync\.aligned\S*\.(s8\.s8|f16\.f16)", kernel.asm["ptx"]))
        ),
    }


def main(capability, paths):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    run, kernels = triton.JITFunction.run, []
    triton.JITFunction.run = lambda *args, **options: kernels.append(run(*args, **options | {"warmup": True}))
    compiled = set()
    for path in paths:
        model = read_graph(path)
        use_uint8_io(model)
        # Layers with operands come first, since they need the most registers.
        launches = list_launches(model, fp16_accumulation="accumulate" in path)
        for launch in sorted(launches, key=lambda launch: -len(launch.operands) - len(launch.outputs)):
            device_layer, layer = launch.device_layer, launch.device_layer.layer
            mma_type = "s8.s8" if device_layer.weights.dtype == torch.int8 else "f16.f16"
            for config in list_configs(layer, capability):
                key = (
                    config._replace(rows=config.method == "rows" and config.rows),
                    layer.size,
                    device_layer.accumulator,
                    layer.image_scale,
                )
                if key not in compiled:
                    compiled.add(key)
                    launch.run(config, range(launch.height))
                    print(
                        json.dumps(
                            describe_kernel(f"{layer.name} {config}", kernels[-1]) | {"expected": [mma_type]}
                        )
                    )
            if layer.border:
                device_layer.compute_border(launch.source.half())
                print(json.dumps(describe_kernel("border", kernels[-1]) | {"expected": ["f16.f16"]}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
