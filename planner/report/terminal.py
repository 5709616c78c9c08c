"""The report as text. Names go in as `Text`, which rich never reads as markup."""

from collections import defaultdict
from collections.abc import Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from planner.plan import Plan
from planner.records import Tensor
from planner.report import facts, words

_BAR_WIDTH = 30
_NODES, _TENSORS_PER_NODE = 8, 2


def show(plan: Plan, title: str) -> None:
    console = Console(highlight=False)
    for section in _sections(plan, title):
        console.print(section)


def table(title: str, *columns: str) -> Table:
    """A plain table. Columns whose heading ends in ">" hold numbers."""
    return Table(
        *(
            Column(name.rstrip(">"), justify="right", no_wrap=True)
            if name.endswith(">")
            else Column(name, overflow="fold")
            for name in columns
        ),
        title=Text("\n" + words.printable(title), "bold"),
        title_justify="left",
        min_width=len(title),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        header_style="dim",
    )


def text(name: str, style: str = "") -> Text:
    return Text(words.printable(name), style)


def _sections(plan: Plan, title: str) -> Iterator[RenderableType]:
    yield text(title, "bold")
    yield _parts(plan)
    yield Text(facts.packing(plan), "dim")
    if plan.steps:
        yield _largest(plan)
    yield _savings(plan)
    if timing := facts.timing(plan):
        yield Text(timing, "dim")
    if advice := facts.advice(plan):
        yield Text("\nTo lower the peak", "bold")
        bullets = Table.grid(padding=(0, 1))
        for sentence in advice:
            bullets.add_row("-", Text(sentence))
        yield bullets
    if verdict := facts.verdict(plan):
        yield Text("\n" + verdict, "bold green" if facts.fits(plan) else "bold red")


def _parts(plan: Plan) -> Table:
    scale = _BAR_WIDTH / max(plan.peak_bytes, facts.unplanned(plan), 1)
    result = table(f"The peak is {words.size(plan.peak_bytes)}", "part", "size>", "share>", "")

    def row(name: str, nbytes: int, colour: str, style: str = "") -> None:
        share = f"{nbytes / max(plan.peak_bytes, 1):.0%}"
        result.add_row(name, words.size(nbytes), share, Text("█" * round(nbytes * scale), colour), style=style)

    for part, nbytes in facts.parts(plan):
        row(words.label(part), nbytes, words.colour(part))
    row("peak", plan.peak_bytes, "", "bold")
    if facts.unplanned(plan):
        row("unplanned", facts.unplanned(plan), "dim")
    return result


def _largest(plan: Plan) -> Table:
    step = plan.steps[plan.peak_step]
    by_node: defaultdict[str, list[Tensor]] = defaultdict(list)
    for tensor in plan.alive_at(plan.peak_step):
        by_node[tensor.node or tensor.name].append(tensor)
    totals = {node: sum(tensor.nbytes for tensor in tensors) for node, tensors in by_node.items()}
    ranked = sorted(totals, key=lambda node: -totals[node])
    where = f"step {plan.peak_step:,} of {len(plan.steps):,} ({step.node or step.name}, {words.label(step.phase)})"
    result = table(f"Alive in the arena at {where}", "node", "total>", "largest tensors", "shape", "size>")
    for node in ranked[:_NODES]:
        largest = [tensor for tensor in by_node[node] if tensor.nbytes * 100 >= by_node[node][0].nbytes]
        for index, tensor in enumerate(largest[:_TENSORS_PER_NODE]):
            result.add_row(
                *(("", "") if index else (text(node), words.size(totals[node]))),
                text(tensor.name.removeprefix(f"{node}:"), words.colour(tensor.role)),
                text(words.shape(tensor.shape) + f" {tensor.dtype}" * (tensor.dtype != "float32")),
                words.size(tensor.nbytes),
            )
    if rest := ranked[_NODES:]:
        result.add_row(f"{len(rest):,} more", words.size(sum(totals[node] for node in rest)), style="dim")
    return result


def _savings(plan: Plan) -> Table:
    result = table("What the plan does", "means", "extent", "adds>", "for example")
    for saving in facts.savings(plan):
        cost = words.duration(saving.seconds) if saving.seconds else ""
        example = text(", ".join(saving.examples[:1]))
        result.add_row(saving.means, saving.extent, cost, example, style="" if saving.examples else "dim")
    return result
