"""Components by name or by import path, with their arguments checked against their signatures."""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, TypeVar, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from gan_ddp.config.schema import ROLES, Config, validate_as_typed
from gan_ddp.errors import UserError, suggest

T = TypeVar("T")
SPANDREL = "spandrel:"  # Before the name of one of that package's architectures. It imports nothing else.


def is_import_path(name: str) -> bool:
    """Whether a name has the form `package.module:attribute`."""
    module, colon, attribute = name.partition(":")
    parts = [*module.split("."), *attribute.split(".")]
    return bool(colon) and all(part.isidentifier() for part in parts) and not name.startswith(SPANDREL)


def import_paths(config: Config) -> set[str]:
    """Those that a launch would follow."""
    parts: list[Any] = [*map(config.model.of, ROLES), config.task, config.loss, *config.loss.regularizers.values()]
    parts += [config.augment, config.schedule, *dict(config.optim).values()]
    names = {*(part.name for part in parts), config.data.source, config.data.inputs or "", config.eval.features}
    return {name for name in names if is_import_path(name) and not name.startswith(("builtin:", "torchvision:"))}


def import_object(path: str) -> Any:
    """Follow `package.module:attribute`. Modules in the working folder are found, however the process began."""
    module_name, _, attribute = path.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = import_module(module_name)
    except ImportError as error:
        raise UserError(f"Cannot import '{path}': {error}. Install it, or put its folder on PYTHONPATH.") from error
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [name for name in dir(found) if not name.startswith("_")]
            raise UserError(f"Cannot import '{path}': there is no '{part}'. {suggest(part, public)}")
        found = getattr(found, part)
    return found


def check_arguments(
    factory: Callable[..., Any], args: Mapping[str, Any], key: str, supplied: Collection[str] = ()
) -> dict[str, Any]:
    """Validate what the user wrote under `key` against a factory's signature. We pass `supplied` ourselves."""
    parameters = inspect.signature(factory).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    settable = {name: parameter for name, parameter in named.items() if name not in supplied}
    for name in args:
        if name in supplied:
            raise UserError(f"'{key}.{name}' follows from the rest of the configuration. Remove it.")
        if name not in settable and not _takes_anything(factory):
            raise UserError(f"Unknown key '{key}.{name}'. {suggest(name, settable)}")
    for name, parameter in settable.items():
        if parameter.default is parameter.empty and name not in args:
            raise UserError(f"'{key}.{name}' has no default. Give it a value.")
    hints = _type_hints(factory)
    return {name: _validate(value, hints.get(name, Any), f"{key}.{name}") for name, value in args.items()}


def _takes_anything(factory: Callable[..., Any]) -> bool:
    definer = next((kind for kind in getattr(factory, "__mro__", ()) if "__init__" in vars(kind)), None)
    if definer is not None and definer.__module__ == "torch.nn.modules.module":
        return False  # It declares **kwargs only to reject them.
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values())


def _type_hints(factory: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_type_hints(factory.__init__ if inspect.isclass(factory) else factory, include_extras=True)
    except (NameError, TypeError):  # Annotations that exist only for a type checker.
        return {}


def _validate(value: Any, hint: Any, key: str) -> Any:
    try:
        adapter = TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
    except PydanticUserError:  # Data classes and models bring their own settings.
        adapter = TypeAdapter(hint)
    try:
        checked = validate_as_typed(value, adapter.validate_python)
    except ValidationError as error:
        problem = error.errors()[0]
        if isinstance(value, dict) and getattr(hint, "model_fields", None) and problem["loc"]:  # A section's own key.
            key, value = ".".join([key, *(each for each in problem["loc"] if isinstance(each, str))]), problem["input"]
        raise UserError(f"'{key}' is {value!r}: {problem['msg'].removeprefix('Value error, ').rstrip('.?')}.") from None
    if isinstance(value, bool) and not isinstance(checked, bool):
        raise UserError(f"'{key}' is {value!r}: Input should be a number.")
    return checked


class Registry(Generic[T]):
    """The built-in components of one kind. Any other is reached by its import path.

    `families` have a function for each prefix, which finds a component by the rest of its name.
    """

    def __init__(
        self,
        kind: str,
        entries: Mapping[str, Callable[..., T]],
        families: Mapping[str, Callable[[str], Callable[..., T]]] | None = None,
    ) -> None:
        self.kind = kind
        self._entries, self._families = dict(entries), families or {}

    def names(self) -> list[str]:
        return list(self._entries)

    def find(self, name: str) -> Callable[..., T]:
        if name in self._entries:
            return self._entries[name]
        for prefix, find in self._families.items():
            if name.startswith(prefix):
                return find(name.removeprefix(prefix))
        if not is_import_path(name):
            raise UserError(f"Unknown {self.kind} '{name}'. {suggest(name, self._entries)}")
        found = import_object(name)
        if not callable(found):
            raise UserError(f"The {self.kind} '{name}' must be a class or a function.")
        return found

    def check(self, name: str, args: Mapping[str, Any], key: str, supplied: Collection[str]) -> dict[str, Any]:
        """Refuse what `build` would refuse, without building. Returns the arguments in their proper types."""
        return check_arguments(self.find(name), args, key, supplied)

    def build(self, name: str, args: Mapping[str, Any], key: str, **context: Any) -> T:
        """Call a factory with the user's `args`, and with those items of `context` that it has parameters for."""
        factory = self.find(name)
        parameters = inspect.signature(factory).parameters
        takes_anything = _takes_anything(factory)
        wanted = {item: value for item, value in context.items() if item in parameters or takes_anything}
        checked = check_arguments(factory, args, key, wanted)
        try:
            return factory(**wanted, **checked)
        except TypeError as error:
            if not (is_import_path(name) and isinstance(wanted.get("resolution"), tuple) and "tuple" in str(error)):
                raise
            raise UserError(
                f"'{name}' failed on resolution={wanted['resolution']}: {error}. "
                "Let it take (height, width), or set a square data.resolution."
            ) from error
