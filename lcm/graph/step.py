"""What a graph was traced as, and for which kind of device."""

from dataclasses import dataclass

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
"""As in torch._inductor.list_mode_options."""
OTHER_BACKEND = "another backend"
"""It stands for the mode of a program that was compiled, but not by Inductor."""


@dataclass(frozen=True, slots=True)
class Step:
    """The step options and torch's numeric settings. The defaults are torch's own."""

    train: bool = False
    optimizer: str | None = None
    autocast: str | None = None
    """A dtype's name, such as "float16"."""
    compile: bool | str = False
    """True for torch.compile's default mode, or the name of another. The nodes are the eager ones either way:
    fusion is applied when the graph is costed."""
    matmul_tf32: bool = False
    cudnn_tf32: bool = True
    cudnn_benchmark: bool = False

    @property
    def compile_mode(self) -> str | None:
        """None for an eager step."""
        return "default" if self.compile is True else str(self.compile) if self.compile else None

    @property
    def cuda_graphs(self) -> bool:
        """Whether a GPU replays its forward and backward passes as CUDA graphs."""
        return self.compile in ("reduce-overhead", "max-autotune")


@dataclass(frozen=True, slots=True)
class Target:
    """The dispatch rules that a graph follows. The default suits a graph that fits any device."""

    kind: str | None = None
    """"cuda", "cpu" or None."""
    compute_capability: tuple[int, int] | None = None
    torch_version: str | None = None
    device: str | None = None
    """The name of the device that it was traced for."""
