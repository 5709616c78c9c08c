import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

SCRIPT = """
import torch, torch.nn.functional as F, nntorch, planner
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters())
x, y = torch.randn(8, 4), torch.randint(3, (8,))
"""
#: What a page's snippets take for granted. The other pages' are run by the tests of the layers and of the planner.
GIVEN = {
    "README.md": "",
    "docs/training.md": "",
    "docs/architecture.md": "",
    "docs/layernodes.md": "",
    "docs/distributed.md": "",
    "docs/compile.md": SCRIPT + "loader = [(x, y)]",
    "docs/tracing.md": SCRIPT + "self, schedule, step = model, float, 2",
    "docs/report.md": SCRIPT + "step = nntorch.TrainStep(model, optimizer, F.cross_entropy); step(x, y)",
    "docs/nntrainer.md": f"""
import nntorch, numpy, pathlib
case = pathlib.Path({str(ROOT / "tests/nntrainer/cases/adam")!r})
data = "[train_set]\\ntype = file\\npath = train.dat\\n"
pathlib.Path("model.ini").write_text((case / "model.ini").read_text() + data)
pathlib.Path("weights.bin").write_bytes((case / "initial.bin").read_bytes())
numpy.ones((8, 5 + 3), "float32").tofile("train.dat")
""",
}


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_snippets_of_each_page_run_in_order(tmp_path):
    with_code = {page.relative_to(ROOT).as_posix() for page in PAGES if snippets(page)}
    assert with_code == {*GIVEN, "docs/layers.md", "docs/planner.md"}
    programs = {page: "\n".join([given, *snippets(ROOT / page)]) for page, given in GIVEN.items()}
    # In a process of their own, because snippets register layers, kernels and rules.
    runner = f"for page, text in {programs!r}.items(): exec(compile(text, page, 'exec'), {{'__name__': '__main__'}})"
    done = subprocess.run([sys.executable, "-c", runner], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
