"""Store images channels-last around convolutions.

Only the strides of private storages change, so the model sees nothing of it. Random draws fill memory in order, so
their kernels do not take any layout, and what they write keeps the one that PyTorch gives it.
"""

import networkx as nx

from nntorch.program import Program, Ref, Storage, Uses


def channels_last(program: Program) -> Program:
    uses = Uses(program)
    images = {
        ref.storage: (ref.shape[1], ref.shape[2] * ref.shape[3], ref.dtype.itemsize)
        for call in program.calls
        for ref in call.results
        if ref.ndim == 4 and ref.numel and ref.whole and ref.contiguous and uses.private(ref.storage)
    }
    for call in program.calls:
        for ref in call.inputs + call.results:
            if ref.storage in images and not (call.kernel.any_layout and _moved(ref, *images[ref.storage])):
                del images[ref.storage]

    # The layout spreads from the convolutions through every call that reads one image and writes another.
    links: nx.Graph = nx.Graph()
    links.add_node(convolutions := object())
    for call in program.calls:
        touched: list[object] = [r.storage for r in call.inputs + call.results if r.storage in images and r.ndim == 4]
        nx.add_path(links, [convolutions, *touched] if call.kernel.wants_channels_last(call) else touched)
    chosen: dict[Storage, tuple[int, int, int]] = {
        storage: images[storage] for storage in nx.node_connected_component(links, convolutions) - {convolutions}
    }
    return program.with_refs(lambda ref: _moved(ref, *chosen[ref.storage]), chosen)


def _moved(ref: Ref, channels: int, pixels: int, itemsize: int) -> Ref | None:
    """`ref` once its storage is [sample, pixel, channel] and not [sample, channel, pixel]. None if no strides can."""

    def digits(index: int) -> tuple[int, int, int]:
        return index // (channels * pixels), index // pixels % channels, index % pixels

    def moved(index: int) -> int:
        sample, channel, pixel = digits(index)
        return (sample * pixels + pixel) * channels + channel

    if ref.dtype.itemsize != itemsize:
        return None
    steps = [(size - 1, digits(stride)) for size, stride in zip(ref.shape, ref.strides, strict=True)]
    _, channel, pixel = digits(ref.offset)
    if (
        channel + sum(n * step[1] for n, step in steps) >= channels
        or pixel + sum(n * step[2] for n, step in steps) >= pixels
    ):
        return None
    strides = tuple(map(moved, ref.strides))
    if ref.ndim == 4 and ref.shape[1] == channels and ref.shape[2] * ref.shape[3] == pixels and ref.contiguous:
        # torch infers the layout from all four strides, those of dimensions of size 1 included.
        strides = (pixels * channels, 1, ref.shape[3] * channels, channels)
    return ref._replace(strides=strides, offset=moved(ref.offset))
