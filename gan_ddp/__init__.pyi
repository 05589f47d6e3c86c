from . import augmentations as augmentations
from . import losses as losses
from . import models as models
from . import regularizers as regularizers
from . import tasks as tasks
from .config.loading import load_config as load_config
from .data import load_dataset as load_dataset
from .distributed.wrapping import wrap as wrap
from .errors import TrainingError as TrainingError
from .errors import UserError as UserError
from .inference.from_python import apply as apply
from .inference.from_python import sample as sample
from .objectives.objective import advance as advance
from .objectives.operations import DiscriminatorOperation as DiscriminatorOperation
from .objectives.operations import GeneratorOperation as GeneratorOperation
from .storage.loading import load_generator as load_generator
from .tasks.batch import Batch as Batch
from .tasks.task import Task as Task
from .training.ema import AveragedGenerator as AveragedGenerator
from .training.launch import train as train

__version__: str
