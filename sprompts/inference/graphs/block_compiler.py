"""Compiles transformer blocks in a child process.

Tracing holds the interpreter lock for many seconds, patches `nn.Module` and autograd for all threads, and
synchronizes the device, so a process that serves or trains must not do it. It only loads the result.
"""

import atexit
import copyreg
import io
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sprompts.backbones.transformer import TransformerBlock

COMPILE_TIMEOUT_SECONDS = 900
INDUCTOR_OPTIONS = {"compile_threads": 1, "triton.autotune_pointwise": False}
"""No pool of worker processes, which would outlive a killed child, and no benchmarks on a busy device."""
_EXAMPLE_SHAPE = (67, 149, 11)
"""Images, tokens and prompt length. All are dynamic, and these values only guide the kernels' block sizes."""


class BlockKernels(NamedTuple):
    """`run_block` for all blocks of one ViT, and for any shapes with at least 2 images."""

    without_prompt: Callable[[TransformerBlock, Tensor, None], Tensor]
    with_prompt: Callable[[TransformerBlock, Tensor, Tensor], Tensor]


def run_block(block: TransformerBlock, x: Tensor, prompt: Tensor | None) -> Tensor:
    """Return `block(x, prompt)`. The weights are inputs of the compiled function, not constants."""
    return block.apply_mlp(block.apply_attention(x, prompt))


def compile_in_child(blocks: Sequence[TransformerBlock], backend: str = "inductor") -> bytes:
    """Compile `run_block` for each of `blocks`, and return the argument of `load_kernels`.

    The child is killed if this process exits first. Inductor's cache on disk shortens later compilations.

    Raises:
        RuntimeError: The child failed, for example because there is no C compiler or no Triton.
        subprocess.TimeoutExpired: It took more than `COMPILE_TIMEOUT_SECONDS`.
    """
    request = pickle.dumps((list(blocks), backend))
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,
    ) as process:
        atexit.register(process.kill)
        try:
            response, errors = process.communicate(request, COMPILE_TIMEOUT_SECONDS)
        finally:
            process.kill()
            atexit.unregister(process.kill)
    if process.returncode:
        cause = errors.decode(errors="replace").strip()[-500:]
        raise RuntimeError(f"the compiler exited with code {process.returncode}: {cause}")
    return response


def load_kernels(response: bytes) -> list[BlockKernels]:
    """Load the result of `compile_in_child`. This traces nothing, and the kernels never recompile."""
    # These take seconds. Their import cycles are safe if every thread starts at dynamo, as an optimizer does.
    import torch._dynamo
    from torch._inductor import config

    with config.patch(INDUCTOR_OPTIONS):
        return [
            BlockKernels(*(torch.compiler.load_compiled_function(io.BytesIO(data)) for data in variants))
            for variants in pickle.loads(response)
        ]


def _get_operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


# A block's activation is an operator of `torch.ops`. The request and the compiled guards both pickle it.
copyreg.pickle(torch._ops.OpOverloadPacket, lambda operator: (_get_operator, (str(operator),)))


@torch.no_grad()
def _compile_variant(block: TransformerBlock, with_prompt: bool, backend: str) -> bytes:
    image_count, token_count, prompt_length = _EXAMPLE_SHAPE
    weight = block.attention_norm.weight
    x = weight.new_zeros(image_count, token_count, len(weight))
    torch._dynamo.mark_dynamic(x, [0, 1])
    prompt = None
    if with_prompt:
        head_width = len(weight) // block.head_count
        prompt = weight.new_zeros(2, image_count, block.head_count, prompt_length, head_width)
        torch._dynamo.mark_dynamic(prompt, [1, 3])
    options: dict[str, Any] = {"guard_filter_fn": _select_shape_guards}
    # By default, whatever differs from the previous block, such as `eps`, would become dynamic too.
    compiler: Any = torch.compile(run_block, fullgraph=True, dynamic=False, backend=backend, options=options)
    function = compiler.aot_compile(((block, x, prompt), {}))
    function(block, x, prompt).sum().item()  # A kernel that faults ends this process, not the parent.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "function")
        function.save_compiled_function(str(path))
        return path.read_bytes()


def _select_shape_guards(guards: Sequence[Any]) -> list[bool]:
    """Keep the guards on the dynamic sizes. The others describe this process, or what all blocks share."""
    return [guard.guard_type == "SHAPE_ENV" for guard in guards]


def _serve_request() -> None:
    from torch._inductor import config

    os.nice(10)
    torch._dynamo.config.enable_aot_compile = True
    with os.fdopen(os.dup(1), "wb") as response, config.patch(INDUCTOR_OPTIONS):
        os.dup2(2, 1)  # Whatever a compiler prints must not enter the response.
        blocks, backend = pickle.load(sys.stdin.buffer)
        variants = [[_compile_variant(block, flag, backend) for flag in (False, True)] for block in blocks]
        pickle.dump(variants, response)


if __name__ == "__main__":
    # The compiled functions refer to their module by name, which must be valid in the parent too.
    from sprompts.inference.graphs import block_compiler

    block_compiler._serve_request()
