from .algorithms.training import Trainer as Trainer
from .algorithms.training import make_train as make_train
from .algorithms.training import make_trainer as make_trainer
from .analysis.comparison import Comparison as Comparison
from .analysis.comparison import compare as compare
from .analysis.report import report as report
from .config.hyper import Hyper as Hyper
from .config.settings import Config as Config
from .errors import EnvError as EnvError
from .errors import InputError as InputError
from .policy.evaluation import evaluate as evaluate
from .policy.loader import Policy as Policy
from .policy.loader import load_policy as load_policy
from .policy.loader import make_policy as make_policy
from .policy.recording import record as record
from .runtime.run import resume as resume
from .runtime.run import run as run
from .storage.loading import load_run as load_run
from .storage.result import Evaluation as Evaluation
from .storage.result import Result as Result
from .sweeps.result import SweepResult as SweepResult
from .sweeps.search_space import Range as Range
from .sweeps.sweep import sweep as sweep

__version__: str
