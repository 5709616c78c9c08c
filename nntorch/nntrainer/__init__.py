"""nntrainer's files (INI models, .bin weights, .dat data sets), and its optimizers and schedules."""

from nntorch.nntrainer.dataset import DatFile
from nntorch.nntrainer.export import save_ini
from nntorch.nntrainer.ini import IniModel, load_ini
from nntorch.nntrainer.optimizers import Adam
from nntorch.nntrainer.schedules import SCHEDULES, Scheduler
from nntorch.nntrainer.syntax import IniError
from nntorch.nntrainer.weight_file import load_bin, save_bin

__all__ = [
    "SCHEDULES",
    "Adam",
    "DatFile",
    "IniError",
    "IniModel",
    "Scheduler",
    "load_bin",
    "load_ini",
    "save_bin",
    "save_ini",
]
