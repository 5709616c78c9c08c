"""`load_ini`: an nntrainer model file as a Network with its optimizer, schedule and data sets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from torch.optim import Optimizer

from nntorch.budget import parse_budget
from nntorch.errors import GraphError
from nntorch.files import PathLike
from nntorch.layers import properties as props
from nntorch.layers.external import FOREIGN_REMEDY
from nntorch.layers.properties import Count, Index, PropertyError, log
from nntorch.network import LayerNode, Network
from nntorch.network.spec import NetworkSpec, NodeSpec, declare, layer_class
from nntorch.nntrainer.dataset import DatFile
from nntorch.nntrainer.optimizers import OPTIMIZERS, AdamWKeys, SgdKeys
from nntorch.nntrainer.schedules import SCHEDULES, Constant, Exponential, Schedule, Scheduler
from nntorch.nntrainer.syntax import IniError, Section, read_sections
from nntorch.step import TrainStep

T = TypeVar("T")

#: Each data set's section, and its key in the old [dataset] section.
DATA_SETS = {"train_set": "traindata", "valid_set": "validdata", "test_set": "testdata"}
#: Every other section is a layer.
RESERVED = ("model", "optimizer", "learningratescheduler", "dataset", *DATA_SETS)
#: Once in [model], next to the key `optimizer`.
_OLD_OPTIMIZER_KEYS = ("learning_rate", "decay_rate", "decay_steps", "beta1", "beta2", "epsilon")
_NAME_KEYS = ("input_layers", "label_layers", "shared_from", "shared_weights")
_RETIRED = {"minibatch": "batch_size", "memory_swap": "fsu", "output_layers": "input_layers in the consumers"}
MAX_BACKBONE_DEPTH = 100


def _budget(value: str) -> str:
    try:
        parse_budget(value)
    except ValueError:
        raise ValueError("a size such as 200MiB, or min") from None
    return value


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keys of [model] that concern a training run rather than the network."""

    epochs: Index = 1
    save_path: str | None = None
    save_best_path: str | None = None
    continue_train: bool = False
    #: Not in nntrainer.
    budget: Annotated[str, _budget] | None = None
    fsu: bool = False
    fsu_path: str = "."
    #: Accepted and unused: every step is planned, and the plan says when to fetch what.
    memory_optimization: bool = True
    fsu_lookahead: Index = 0
    type: str = ""
    tensor_type: str = ""
    tensor_format: str = ""


@dataclass(frozen=True)
class _DataSetKeys:
    path: str
    type: Literal["file"] = "file"
    buffer_size: Count = 1


@dataclass(frozen=True)
class _OldDataSetKeys:
    traindata: str
    validdata: str | None = None
    testdata: str | None = None
    labeldata: str | None = None
    buffersize: Count = 1
    buffer_size: Count = 1


@dataclass
class IniModel:
    """What an INI file describes. Without an optimizer in the file, `optimizer` and `scheduler` are None."""

    network: Network
    optimizer: Optimizer | None
    #: Step it once after each batch.
    scheduler: Scheduler | None
    settings: Settings
    #: The optimizer's `type` in the file.
    optimizer_type: str | None = None
    train_set: DatFile | None = None
    valid_set: DatFile | None = None
    test_set: DatFile | None = None

    @property
    def batch_size(self) -> int:
        return self.network.batch_size

    @property
    def epochs(self) -> int:
        return self.settings.epochs

    def swap_dir(self, given: PathLike | None = None) -> PathLike | None:
        return given or (self.settings.fsu_path if self.settings.fsu else None)

    def train_step(self, budget: int | str | None = None, swap_dir: PathLike | None = None) -> TrainStep:
        """A step with the file's `budget` and `fsu`, unless they are given. `fsu` alone means the least memory."""
        if self.optimizer is None or not self.network.wiring.losses:
            raise IniError("Training needs an [optimizer] section, and a loss in [model] or a loss layer.")
        if budget is None:
            budget = self.settings.budget or ("min" if self.settings.fsu else None)
        return TrainStep(self.network, self.optimizer, budget=budget, swap_dir=self.swap_dir(swap_dir))


def _typed(section: Section, types: Mapping[str, type[T]], default: str | None = None) -> tuple[str, T]:
    """The section's `type`, and the other keys as the dataclass of that type."""
    given = dict(section.values)
    kind = given.pop("type", default or "").lower()
    with section.blamed():
        if kind not in types:
            raise PropertyError(f"type is {kind!r}, but must be one of {', '.join(types)}.")
        return kind, props.construct(types[kind], given, also_known=["type"])


def _optimizer_section(sections: Mapping[str, Section]) -> Section | None:
    model = sections["model"]
    if "optimizer" not in model.values:
        for key in _OLD_OPTIMIZER_KEYS:
            model.ignore(key, "it belongs in [optimizer]")
        return sections.get("optimizer")
    if "optimizer" in sections:
        raise IniError(f"{model}: optimizer is given both as a key and as a section; remove one.")
    kind = model.values.pop("optimizer").lower()
    old = {key: model.values.pop(key) for key in _OLD_OPTIMIZER_KEYS if key in model.values}
    taken = props.hints(OPTIMIZERS.get(kind, SgdKeys))
    return replace(model, values={"type": kind} | {key: value for key, value in old.items() if key in taken})


def _schedule(section: Section, keys: SgdKeys) -> Schedule:
    """What an optimizer's own keys ask for."""
    # nntrainer passes the rate on as text with six decimals. Rounding a tiny rate to 0 would stop all training.
    rate = round(keys.learning_rate, 6) or keys.learning_rate
    if rate != keys.learning_rate:
        log.warning("%s: learning_rate is rounded to %g, as in nntrainer. A scheduler's is not.", section, rate)
    if keys.decay_rate is None and keys.decay_steps is None:
        return Constant(rate)
    if keys.decay_rate is None or keys.decay_steps is None:
        raise IniError(f"{section}: decay_rate and decay_steps must be given together.")
    return Exponential(rate, keys.decay_rate, keys.decay_steps)


def _lowered(values: Mapping[str, str]) -> dict[str, str]:
    for key in values.keys() & _RETIRED.keys():
        raise PropertyError(f"{key} is no longer accepted; use {_RETIRED[key]}.")
    return {key: value.lower() if key in _NAME_KEYS else value for key, value in values.items()}


def _layer(section: Section, decays: bool) -> NodeSpec:
    """`decays` is false if the optimizer ignores the decay keys of a layer that is not clipped."""
    values = section.values
    if "type" not in values:
        misspelled = props.suggest(section.name, RESERVED)
        raise PropertyError(f"a layer needs a type or a backbone. {misspelled * misspelled.startswith('Did')}".strip())
    kind = values.pop("type")
    for key in () if kind.lower() == "time_dist" else layer_class(kind).ignored_in_ini:
        section.ignore(key, f"{kind} does not use it")
    for key in () if decays or "clip_grad_by_norm" in values else ("weight_decay", "bias_decay"):
        section.ignore(key, "adamw uses only its own weight_decay")
    if values.get("distribute", "").lower() == "true":
        section.ignore("flatten", "the layer has distribute")
    return replace(declare(kind, _lowered(values) | {"name": section.name}), line=f"{section.file}:{section.line}")


def _layers(
    sections: Mapping[str, Section], decays: bool, including: tuple[Path, ...], seen: set[Path]
) -> Iterator[NodeSpec]:
    """The layers of a file, with those of its backbones spliced in."""
    for section in (section for name, section in sections.items() if name not in RESERVED):
        with section.blamed():
            if "backbone" not in section.values:
                yield _layer(section, decays)
                continue
            path = section.file.parent / section.values["backbone"]
            if path.suffix.lower() != ".ini":
                raise PropertyError(f"backbone is {path.name!r}, which is not an INI file. {FOREIGN_REMEDY}")
            if not path.is_file():
                raise PropertyError(f"backbone is {str(path)!r}, which does not exist.")
            if path.resolve() in including:
                chain = " -> ".join(file.name for file in (*including, path))
                raise PropertyError(f"backbone includes itself: {chain}.")
            if path.resolve() in seen:
                raise PropertyError(f"backbone {path.name!r} is included twice, which would repeat its layers' names.")
            if len(including) > MAX_BACKBONE_DEPTH:
                raise PropertyError(f"backbone is nested deeper than the limit of {MAX_BACKBONE_DEPTH}.")
            seen.add(path.resolve())
            trainable = props.check(NodeSpec, {"trainable": section.values.get("trainable", True)})
        for layer in _layers(read_sections(path), decays, (*including, path.resolve()), seen):
            yield replace(layer, **trainable)


def _data_paths(sections: Mapping[str, Section]) -> dict[str, Path]:
    paths = {}
    if old := sections.get("dataset"):
        with old.blamed():
            props.construct(_OldDataSetKeys, old.values)
        paths = {name: old.file.parent / old.values[key] for name, key in DATA_SETS.items() if key in old.values}
    for section in (sections[name] for name in DATA_SETS if name in sections):
        with section.blamed():
            paths[section.name] = Path(props.construct(_DataSetKeys, section.values).path)
    return paths


def _model_keys(model: Section) -> tuple[Settings, dict[str, Any]]:
    """The settings, and the options of the Network."""
    with model.blamed():
        given = _lowered(model.values)
        own = {key: given.pop(key) for key in props.hints(NetworkSpec) if key in given and key != "four_axes"}
        settings, options = props.construct(Settings, given, props.hints(NetworkSpec)), props.check(NetworkSpec, own)
    beside = {key: str(model.file.parent / given[key]) for key in ("save_path",) if key in given}
    return replace(settings, **beside), {"batch_size": 1, **options, "four_axes": True}  # type: ignore[arg-type]


def load_ini(path: PathLike, *, data: Mapping[str, PathLike] | None = None, **options: Any) -> IniModel:
    """Read an nntrainer model. Every tensor has the four axes batch:channel:height:width.

    `data` replaces the files of "train_set", "valid_set" or "test_set". `options`, such as `batch_size`, replace
    those that the file gives its `Network`.
    """
    path = Path(path)
    sections = read_sections(path)
    if "model" not in sections:
        raise IniError(f"{path} has no [model] section. A file of layers alone can be another model's backbone.")
    optimizer_section = _optimizer_section(sections)
    settings, network_options = _model_keys(sections["model"])
    kind, keys = _typed(optimizer_section, OPTIMIZERS, "adam") if optimizer_section else (None, None)
    decays = not isinstance(keys, AdamWKeys) or "clip_grad_by_norm" in network_options
    layers = [LayerNode(layer) for layer in _layers(sections, decays, (path.resolve(),), set())]
    schedule = _typed(sections["learningratescheduler"], SCHEDULES)[1] if "learningratescheduler" in sections else None
    paths = _data_paths(sections) | dict(data or {})
    try:
        network = Network(layers, **network_options | options)
    except GraphError as error:
        raise IniError(f"{path}: {error}") from None
    optimizer = scheduler = None
    if optimizer_section and keys:
        optimizer = keys.create([{"params": [w for w in network.parameters() if w.is_floating_point()]}])
        scheduler = Scheduler(optimizer, schedule or _schedule(optimizer_section, keys))
    sets = {name: DatFile(file, network) for name, file in paths.items()}
    return IniModel(network, optimizer, scheduler, settings, kind, **sets)
